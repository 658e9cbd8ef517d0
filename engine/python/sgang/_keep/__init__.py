"""Rescue: a loop on the program's own gloo or NCCL starts again from where a death found it."""
