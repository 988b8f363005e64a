# Both roles on one machine, serving two drives to one network.
#
#   fanfs config check single-machine.yaml
#   fanfs serve --config single-machine.yaml
#
# docs/reference/configuration.md lists every key.

# Any text of 32 bytes or more. To make one:
#   (umask 077; head -c 32 /dev/urandom | base64 >/etc/fanfs/secret)
secret_file: /etc/fanfs/secret

# Commands, /metrics and /ready. Data servers on other machines join here.
admin: 0.0.0.0:9049

mds:
  # Clients run: mount -t nfs -o vers=4.2 THIS_MACHINE:/ /mnt
  listen: 0.0.0.0:2049
  # Names, attributes and the whereabouts of all data. Put it on a fast disk.
  store: /var/lib/fanfs
  exports:
    - path: /
      clients: [10.0.0.0/16]
      access: rw
  # Each copy needs a machine of its own. Put the drives on RAID to outlast the loss of one.
  policies:
    - {path: /, copies: 1}

# Without `join`, the data server joins the metadata server above.
ds:
  # Clients read and write here, so they must reach this port too.
  listen: 0.0.0.0:2050
  # One directory on each mounted drive.
  drives: [/nvme0, /nvme1]
