# The metadata server of a cluster. Each machine with drives runs data-server.yaml.
#
#   fanfs config check metadata-server.yaml
#   fanfs serve --config metadata-server.yaml
#
# docs/reference/configuration.md lists every key.

name: mds-1

# The same on every node: any text of 32 bytes or more. To make one:
#   (umask 077; head -c 32 /dev/urandom | base64 >/etc/fanfs/secret)
secret_file: /etc/fanfs/secret

# Data servers join here. Also commands, /metrics and /ready.
admin: 10.0.0.1:9049

mds:
  # Clients run: mount -t nfs -o vers=4.2 10.0.0.1:/ /mnt
  listen: 10.0.0.1:2049
  # Names, attributes and the whereabouts of all data. Put it on a fast disk.
  store: /var/lib/fanfs
  # Memory for metadata.
  cache: 2GiB
  # How long a silent client keeps its open files.
  lease: 90s
  # How long a node may be away before its copies are made anew. A reboot should fit.
  rebuild_after: 5m
  # What each node may spend on rebuilding, moving and scrubbing.
  move_rate: 256MiB/s

  # As in exports(5), an export is read-only, squashes root and wants a
  # privileged source port unless it says otherwise.
  exports:
    # The compute nodes.
    - path: /
      clients: [10.0.0.0/16]
      access: rw
      # A client sends only 16 of a user's groups. Look them up here instead.
      manage_gids: true
    # An admin host, whose root stays root.
    - path: /
      clients: [10.1.0.5]
      access: rw
      root_squash: false
    # Another network may read one directory, as the anonymous user.
    - path: /datasets
      clients: [10.2.0.0/16]
      all_squash: true

  # For each setting, the last matching rule wins. docs/reference/configuration.md lists the keys.
  policies:
    # A file moves on to the next data server every `stripe` bytes.
    # Writes go on while `min_copies` of the `copies` can be had.
    - {path: /, copies: 2, min_copies: 1, stripe: 64MiB}
    # A short stripe spreads even a modest file over many servers.
    - {path: /datasets, stripe: 8MiB}
    # Temporary files need no second copy.
    - {path: /scratch, name: ["*.tmp", "core.*"], copies: 1}
    # Checkpoints land on the writer's own drives, and drain from there.
    - {path: /checkpoints, write: local, tier: default}
    # After a month without reads or writes, they go to the bucket below.
    - {path: /checkpoints, idle_for: 30d, tier: archive}
    # setfattr -n user.fanfs.tags -v hot PATH keeps a copy on the nodes with `tier: gpu`.
    - {tag: hot, cache: gpu}

  # The data servers take the keys from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  buckets:
    archive: {url: "s3://bucket/prefix", endpoint: "https://s3.example.org"}
