"""Writes tiny untrained Ultralytics models to the current directory. A script, as ultralytics patches torch."""

import shutil

import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel, yaml_model_load

from berryscope.simulator import still

IMAGE_SIZE = 128
CLASS_NAMES = ("Ripe", "flower", "unripe", "green")
EXPORTS = {
    "yolov8n": {"opset": 12, "batch": 2, "imgsz": (96, IMAGE_SIZE)},
    "yolo11n": {"dynamic": True},
    "yolo26n": {"nms": False, "opset": 20},
}

torch.set_num_threads(1)
images = torch.stack([torch.from_numpy(still(256, 256, 60, 18, seed).picture) for seed in range(2)])
for name, options in EXPORTS.items():
    torch.manual_seed(0)
    config = yaml_model_load(f"{name}.yaml")
    config["scales"]["n"][1] = 0.125
    network = DetectionModel(config, nc=len(CLASS_NAMES), verbose=False)
    network.names = dict(enumerate(CLASS_NAMES))
    # Scale the activations, so that scores depend on the pixels and spread around 0.25.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum, module.eps = 1, 0.01
    for parameter_name, parameter in network.model[-1].named_parameters():
        if "cv3" in parameter_name and parameter_name.split(".")[2:] == ["2", "weight"]:
            parameter.data *= 15
        elif "cv3" in parameter_name and parameter_name.split(".")[2:] == ["2", "bias"]:
            parameter.data.fill_(-2)
        elif "cv2" in parameter_name and parameter_name.split(".")[2:] == ["2", "bias"]:
            parameter.data = (1 - torch.arange(len(parameter)) % network.model[-1].reg_max).float()
    with torch.no_grad():
        network.train()(images.flip(3).movedim(3, 1) / 255)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_var *= 1.5  # or other images' activations grow with depth
    checkpoint = {"model": network.eval(), "train_args": {"imgsz": IMAGE_SIZE, "task": "detect"}}
    torch.save(checkpoint, f"{name}.pt")
    YOLO(f"{name}.pt").export(format="onnx", simplify=False, **options)
shutil.copy("yolo26n.pt", "half.pt")
YOLO("half.pt").export(format="onnx", simplify=False, quantize=16)
