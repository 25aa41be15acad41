// A USB camera behind /dev/zero, for LD_PRELOAD: the V4L2 calls as the kernel's uvcvideo answers them, so that OpenCV's
// real back end runs. It has YUYV, and Motion JPEG if UVC_JPEG names the file to send. Every third JPEG is truncated.
#include <dlfcn.h>
#include <linux/videodev2.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <deque>

static const unsigned kBufferBytes = 1 << 20, kBuffers = 8;
static unsigned char buffers[kBuffers][kBufferBytes] __attribute__((aligned(65536)));
static v4l2_pix_format format = {640, 480, V4L2_PIX_FMT_YUYV};
static std::deque<unsigned> queued;
static int camera = -1, frames = 0;

static unsigned fill_buffer(unsigned char* buffer) {
  if (format.pixelformat == V4L2_PIX_FMT_YUYV) {
    for (unsigned i = 0; i < format.sizeimage; i += 4) memcpy(buffer + i, "\x48\xd0\x48\x68", 4);  // blue
    return format.sizeimage;
  }
  FILE* file = fopen(getenv("UVC_JPEG"), "rb");
  unsigned size = fread(buffer, 1, kBufferBytes, file);
  fclose(file);
  return ++frames % 3 ? size : size * 3 / 4;
}

static int handle_ioctl(unsigned request, void* argument) {
  auto* requested = &static_cast<v4l2_format*>(argument)->fmt.pix;
  auto* buffer = static_cast<v4l2_buffer*>(argument);
  switch (request) {
    case VIDIOC_QUERYCAP:
      static_cast<v4l2_capability*>(argument)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
      return 0;
    case VIDIOC_S_FMT:  // a format that the camera lacks is replaced, not rejected
      format = *requested;
      if (format.pixelformat != V4L2_PIX_FMT_MJPEG || !getenv("UVC_JPEG")) format.pixelformat = V4L2_PIX_FMT_YUYV;
      format.bytesperline = 2 * format.width, format.sizeimage = format.bytesperline * format.height;
      [[fallthrough]];
    case VIDIOC_G_FMT:
      *requested = format;
      return 0;
    case VIDIOC_QUERYBUF:
      buffer->length = kBufferBytes, buffer->m.offset = buffer->index * kBufferBytes;
      return 0;
    case VIDIOC_QBUF:
      queued.push_back(buffer->index);
      return 0;
    case VIDIOC_DQBUF: {
      if (queued.empty()) return errno = EINVAL, -1;
      timespec now;
      clock_gettime(CLOCK_MONOTONIC, &now);
      usleep(50000);
      buffer->index = queued.front(), buffer->length = kBufferBytes, buffer->bytesused = fill_buffer(buffers[buffer->index]);
      buffer->timestamp = {now.tv_sec, now.tv_nsec / 1000};
      queued.pop_front();
      return 0;
    }
    case VIDIOC_STREAMOFF:
      queued.clear();
      [[fallthrough]];
    case VIDIOC_STREAMON: case VIDIOC_REQBUFS: case VIDIOC_S_PARM: case VIDIOC_G_PARM:
      return 0;
  }
  return errno = EINVAL, -1;
}

template <class Function>
static Function* find_next_symbol(Function*, const char* name) { return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name)); }

extern "C" int ioctl(int descriptor, unsigned long request, ...) noexcept {
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (_IOC_TYPE(request) != 'V') return find_next_symbol(ioctl, "ioctl")(descriptor, request, argument);
  camera = descriptor;
  return handle_ioctl(request, argument);
}

extern "C" void* mmap(void* address, size_t size, int access, int flags, int descriptor, off_t offset) noexcept {
  if (camera >= 0 && descriptor == camera) return buffers[offset / kBufferBytes];
  return find_next_symbol(mmap, "mmap")(address, size, access, flags, descriptor, offset);
}

extern "C" void* mmap64(void* address, size_t size, int access, int flags, int descriptor, off64_t offset) noexcept {
  return mmap(address, size, access, flags, descriptor, offset);
}

extern "C" int munmap(void* address, size_t size) noexcept {
  return address >= buffers && address < buffers + kBuffers ? 0 : find_next_symbol(munmap, "munmap")(address, size);
}
