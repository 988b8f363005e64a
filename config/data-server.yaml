# A data server. The file names no address of its own, so every machine with
# the same drives can use it unchanged. Nodes start in any order.
#
#   fanfs config check data-server.yaml
#   fanfs serve --config data-server.yaml
#
# docs/reference/configuration.md lists every key.

# Unique in the cluster. The default is the host name.
#name: gpu-07

# A copy of the metadata server's.
secret_file: /etc/fanfs/secret

# /metrics and /ready.
admin: 0.0.0.0:9049

ds:
  # Clients read and write here.
  listen: 0.0.0.0:2050
  # Clients are sent to the address that this node joins from. Set this if they
  # must use another, as on a separate storage network or behind NAT. List one
  # address for each network card to spread the clients over them.
  #advertise: 10.0.0.7:2050
  # The metadata server's `admin` address.
  join: [10.0.0.1:9049]
  # One directory on each mounted drive.
  drives: [/nvme0, /nvme1]
  # Policies place data by this name. Use `gpu`, say, on compute nodes.
  tier: default
  # Copies go to different domains. The default is the node's name.
  #failure_domain: rack-3
  # auto uses io_uring where the kernel allows it, and threads elsewhere.
  engine: auto
