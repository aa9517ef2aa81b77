"""Helpers for the frameworks that call NCCL-EP."""
