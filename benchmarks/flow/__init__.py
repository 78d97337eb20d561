"""RAFT against torchvision."""
