"""Data that crosses boundaries: conversations, jobs, events and errors."""
