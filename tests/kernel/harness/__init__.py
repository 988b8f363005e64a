"""What the cases are built from: the lab, fanfs servers in it, and clients under QEMU."""
