// An image with tap, pinch and wheel zoom. Cluster labels keep a constant size.

import { createButton, createNode } from "./components.js";

const MAX_ZOOM = 8;
const TAP_ZOOM = 3;
const TAP_PIXELS = 8;
const LABEL_PIXELS = 26;
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export class Zoom {
  #pointers = new Map();
  #dragDistance = 0;
  #clusters = [];
  #labels = [];
  #selectedIndex = null;
  #zoom = 1;
  #center = [0.5, 0.5]; // normalized image coordinates of the viewport's center

  constructor(container) {
    this.image = Object.assign(createNode("img"), { alt: "The picture with its berries marked", onload: () => this.#render() });
    this.image.onerror = () => ([this.canvas.hidden, this.placeholder.hidden, this.zoomButton.hidden] = [true, false, true]);
    this.canvas = createNode("div");
    this.placeholder = createNode("p", "The rig holds no picture of this.");
    this.zoomButton = createButton(".repeats", () => this.#toggleZoom(), "+");
    this.frame = createNode("div.zoom", this.canvas, this.placeholder, this.zoomButton);
    container.append(this.frame);
    this.frame.onpointerdown = (event) => this.#onPointerDown(event);
    this.frame.onpointermove = (event) => this.#onPointerMove(event);
    this.frame.onpointerup = this.frame.onpointercancel = (event) => this.#onPointerUp(event);
    this.frame.onwheel = (event) => {
      event.preventDefault();
      this.#zoomBy(Math.exp(-event.deltaY / 400), this.#getPointerOffset(event));
    };
    new ResizeObserver(() => this.#render()).observe(this.frame);
    this.showItem(null);
  }

  showItem(item) {
    if (item && item.id === this.id) return;
    this.id = item?.id;
    [this.#zoom, this.#center, this.#selectedIndex, this.#clusters] = [1, [0.5, 0.5], null, item?.clusters ?? []];
    this.#labels = this.#clusters.map(({ anchor }, index) => {
      const label = createNode("b", index + 1);
      if (anchor) Object.assign(label.style, { left: `${100 * anchor[0]}%`, top: `${100 * anchor[1]}%` });
      return label;
    });
    this.canvas.replaceChildren(this.image, ...this.#labels);
    this.canvas.hidden = this.placeholder.hidden = this.zoomButton.hidden = true;
    this.image.removeAttribute("src");
    if (item) this.image.src = `/api/picture.jpg?id=${encodeURIComponent(item.id)}`;
  }

  // Fits cluster `index` in the viewport.
  zoomToCluster(index) {
    const [left, top, right, bottom] = this.#clusters[index].box ?? [0, 0, 1, 1];
    const [width, height] = this.#getScaledSize(1);
    const fit = Math.min(this.frame.clientWidth / (width * (right - left)), this.frame.clientHeight / (height * (bottom - top)));
    [this.#selectedIndex, this.#zoom, this.#center] = [index, clamp(0.65 * fit, 1, MAX_ZOOM), [(left + right) / 2, (top + bottom) / 2]];
    this.#render();
  }

  #getScaledSize(zoom = this.#zoom) {
    const { naturalWidth: width, naturalHeight: height } = this.image;
    const scale = zoom * Math.min(this.frame.clientWidth / width, this.frame.clientHeight / height);
    return [scale * width, scale * height];
  }

  #getPointerOffset({ clientX, clientY }) {
    const box = this.frame.getBoundingClientRect();
    return [clientX - box.left - box.width / 2, clientY - box.top - box.height / 2];
  }

  #toggleZoom(at = [0, 0]) {
    this.#zoomBy(this.#zoom > 1 ? 0 : TAP_ZOOM, at);
  }

  // Scales by `factor` and moves the image point at `from` to `to`, both in pixels from the viewport's center.
  #zoomBy(factor, from, to = from) {
    if (!this.image.naturalWidth) return;
    const before = this.#getScaledSize();
    this.#zoom = clamp(this.#zoom * factor, 1, MAX_ZOOM);
    const after = this.#getScaledSize();
    this.#center = this.#center.map((center, axis) => center + from[axis] / before[axis] - to[axis] / after[axis]);
    this.#render();
  }

  #onPointerDown(event) {
    if (event.target === this.zoomButton) return;
    this.frame.setPointerCapture(event.pointerId);
    this.#dragDistance = this.#pointers.size ? Infinity : 0;
    this.#pointers.set(event.pointerId, this.#getPointerOffset(event));
  }

  #onPointerMove(event) {
    const [from, to] = [this.#pointers.get(event.pointerId), this.#getPointerOffset(event)];
    if (!from) return;
    const other = [...this.#pointers].find(([id]) => id !== event.pointerId)?.[1];
    const getDistance = (first, second) => Math.max(1e-3, Math.hypot(first[0] - second[0], first[1] - second[1]));
    this.#pointers.set(event.pointerId, to);
    this.#dragDistance += getDistance(from, to);
    this.#zoomBy(other ? getDistance(to, other) / getDistance(from, other) : 1, from, to);
  }

  #onPointerUp(event) {
    const isTap = this.#pointers.delete(event.pointerId) && event.type === "pointerup" && this.#dragDistance < TAP_PIXELS;
    if (isTap) this.#toggleZoom(this.#getPointerOffset(event));
  }

  #render() {
    if (!this.image.naturalWidth || !this.frame.clientWidth) return;
    const [size, viewport] = [this.#getScaledSize(), [this.frame.clientWidth, this.frame.clientHeight]];
    this.#center = this.#center.map((center, axis) => {
      const margin = Math.min(0.5, viewport[axis] / size[axis] / 2);
      return clamp(center, margin, 1 - margin);
    });
    const [left, top] = this.#center.map((center, axis) => `${viewport[axis] / 2 - center * size[axis]}px`);
    Object.assign(this.canvas.style, { left, top, width: `${size[0]}px`, height: `${size[1]}px` });
    this.canvas.hidden = this.zoomButton.hidden = false;
    this.zoomButton.textContent = this.#zoom > 1 ? "−" : "+";
    this.zoomButton.setAttribute("aria-label", this.#zoom > 1 ? "Show the whole picture" : "Enlarge");
    this.#layOutLabels(size);
  }

  // Hides labels that would overlap another label or cover their own cluster at the current zoom.
  #layOutLabels([width, height]) {
    const occupied = [];
    this.#clusters.forEach(({ box, anchor }, index) => {
      const [x, y] = box ? [width * anchor[0], height * anchor[1]] : [];
      const isCrowded = occupied.some((other) => Math.max(Math.abs(other[0] - x), Math.abs(other[1] - y)) < LABEL_PIXELS);
      const isTiny = box && width * (box[2] - box[0]) + height * (box[3] - box[1]) < 2 * LABEL_PIXELS;
      const label = this.#labels[index];
      label.hidden = !box || ((isCrowded || isTiny) && index !== this.#selectedIndex);
      label.className = index === this.#selectedIndex ? "chosen" : "";
      label.style.marginTop = `${Math.max(0, LABEL_PIXELS - y)}px`;
      label.style.marginLeft = `${clamp(x, LABEL_PIXELS, width - LABEL_PIXELS) - x}px`;
      if (!label.hidden) occupied.push([x, y]);
    });
  }
}
