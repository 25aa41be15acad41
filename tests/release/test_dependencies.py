import ast
import re
import sys

import pytest
import tomli

from berryscope.errors import format_user_error
from tests.support.checkout import CHECKOUT

PROJECT = tomli.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "paho": "paho-mqtt",
    "pydantic_core": "pydantic",
    "ultralytics": "ultralytics-opencv-headless",
    "yaml": "pyyaml",
    "zxingcpp": "zxing-cpp",
}
SYSTEM_PACKAGES = {
    "picamera2",
    "libcamera",
    "tensorrt",
    "rclpy",
    *(f"{name}_msgs" for name in ("sensor", "std", "vision")),
}


def find_imported_libraries(directory):
    modules = set()
    for path in (CHECKOUT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    libraries = {module.partition(".")[0] for module in modules if not module.startswith("berryscope")}
    return libraries - sys.stdlib_module_names - SYSTEM_PACKAGES


def is_declared(requirements, library):
    names = [re.match(r"[\w-]+", requirement)[0] for requirement in requirements]
    return DISTRIBUTIONS.get(library, library.replace("_", "-")) in names


@pytest.mark.parametrize(
    ("directory", "extras"),
    [
        ("edge", ["field", "parquet", "cuda", "ros", "realsense", "export"]),
        ("calibration", ["export"]),
        ("export", ["export", "train", "ultralytics"]),
        ("training", ["export", "train"]),
    ],
)
def test_every_import_is_declared_and_import_error_names_extra(directory, extras):
    for library in find_imported_libraries(directory):
        if not is_declared(PROJECT["dependencies"], library):
            declaring = [extra for extra in extras if is_declared(PROJECT["optional-dependencies"][extra], library)]
            assert declaring, f"{directory} imports {library}"
            assert f'".[{declaring[0]}]"' in str(format_user_error(ModuleNotFoundError(name=library))), library
