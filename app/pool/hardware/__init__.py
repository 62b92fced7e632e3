"""What the machine has: its devices, their sensors, and host memory."""
