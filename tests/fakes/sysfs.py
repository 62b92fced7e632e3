"""A sysfs tree with the files and units of the kernel's amdgpu documentation.

Give its root to a server as `pool.sysfs`. Writing a card again changes its readings.
"""

from pathlib import Path

GIB = 2**30


def write_files(root, files):
    for name, value in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")


def write_amd_card(root, card=0, pci_id="0000:03:00.0", **changes):
    """A keyword names a file and gives its content; None leaves the file out."""
    values = {
        "vendor": "0x1002",
        "unique_id": f"{card + 1:016x}",
        "mem_info_vram_total": 16 * GIB,
        "mem_info_vram_used": 4 * GIB,
        "mem_info_gtt_total": 32 * GIB,
        "mem_info_gtt_used": GIB,
        "gpu_busy_percent": 35,
        # Millidegrees and microwatts.
        "temp1_input": 54_000,
        "power1_average": 120_000_000,
        **changes,
    }
    device = Path(root, "devices/pci0000:00", pci_id)
    monitor = f"hwmon/hwmon{card}/"
    write_files(
        device,
        {
            (monitor if name.startswith(("temp", "power")) else "") + name: value
            for name, value in values.items()
            if value is not None
        },
    )
    drm = Path(root, "class/drm")
    if not (drm / f"card{card}").exists():
        # A connector sits beside each card, and its `device` is the card.
        for name, target in {
            f"card{card}": device,
            f"card{card}-DP-1": drm / f"card{card}",
        }.items():
            (drm / name).mkdir(parents=True)
            (drm / name / "device").symlink_to(target)
    return Path(root)
