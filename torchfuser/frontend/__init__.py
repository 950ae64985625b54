"""The way in from torch.compile."""
