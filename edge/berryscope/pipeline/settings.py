"""The `[passes]` and `[picking]` sections of the configuration."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from berryscope.camera.transforms import validate_quaternion
from berryscope.system.settings import ConfigPath, ConfigSection, NonEmptyStr

_MAX_LENGTH_M = 20


class PassSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    start: Literal["automatic", "manual"] | None = None
    """Whether a pass starts with a live camera. Unset, it does, except on a handheld rig."""
    handheld: bool | None = None
    """Whether an interrupted pass resumes only on request, and a stationary pass is partial."""
    resume_minutes: float = Field(default=30, ge=0, le=10_000)
    """A pass that was interrupted longer ago than this is not resumed."""
    slip_seconds: float = Field(default=10, ge=0, le=600)
    """The undo window: naming a plot that was left more recently than this continues its pass."""
    sample_seconds: float = Field(default=60, ge=1)
    """In each such interval, the frame with most berries is saved as an overlay for reports."""
    clean_frames_per_hour: int = Field(default=30, ge=0, le=3600)
    """The maximum rate at which unannotated frames are saved for labeling."""


def _validate_length(length_m: float) -> float:
    if abs(length_m) > _MAX_LENGTH_M:
        raise ValueError(f"expected metres, at most {_MAX_LENGTH_M}; divide millimetres by 1000")
    return length_m


_Length = Annotated[float, AfterValidator(_validate_length)]
_Vector = Annotated[tuple[_Length, ...], Field(min_length=3, max_length=3)]


class PickingSettings(ConfigSection):
    """Positions are in `robot_frame` or, without it, in the camera's optical frame."""

    robot_frame: NonEmptyStr | None = None
    mount_frame: NonEmptyStr | None = None
    """The moving frame that carries the camera, whose pose is streamed."""
    camera_translation_m: _Vector | None = None
    """With the quaternion, the hand-eye calibration: the optical frame's pose in `mount_frame`, else `robot_frame`."""
    camera_quaternion_xyzw: Annotated[tuple[float, ...], AfterValidator(validate_quaternion)] | None = None
    workspace_min_m: _Vector | None = None
    workspace_max_m: _Vector | None = None
    max_reach_m: _Length | None = Field(default=None, gt=0)
    gripper_mask: ConfigPath | None = None
    exclusion_s: float = Field(default=600, gt=0)
    """How long a picked or failed berry is remembered after it was last detected."""

    @property
    def is_pose_streamed(self) -> bool:
        return bool(self.robot_frame and (self.mount_frame or not self.camera_translation_m))

    @model_validator(mode="after")
    def _validate_combination(self) -> "PickingSettings":
        if bool(self.camera_translation_m) != bool(self.camera_quaternion_xyzw):
            raise ValueError("set both camera_translation_m and camera_quaternion_xyzw, or neither")
        if (self.camera_translation_m or self.mount_frame) and not self.robot_frame:
            raise ValueError('a camera pose requires robot_frame, such as "base_link"')
        if any(low >= high for low, high in zip(self.workspace_min_m or (), self.workspace_max_m or (), strict=False)):
            raise ValueError("workspace_min_m must be less than workspace_max_m on each axis")
        return self
