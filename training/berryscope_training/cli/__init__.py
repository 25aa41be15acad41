"""The subcommands that training adds. They import torch only when they run."""
