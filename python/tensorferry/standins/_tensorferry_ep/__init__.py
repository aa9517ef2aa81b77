"""What the stand-ins for nixl_ep and deep_ep have in common."""
