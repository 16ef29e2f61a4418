"""PyTorch's checkpoints and state dicts, from `torch.save` or safetensors, read without torch or pickle."""
