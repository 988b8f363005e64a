# One of several metadata servers that share a PostgreSQL store. One is active and the others stand by.
# Only `name` and `admin` differ between them. docs/admin/high-availability.md has the steps.
#
# Give each data server all of their admin addresses:
#   join: [10.0.0.2:9049, 10.0.0.3:9049]

name: mds-1
secret_file: /etc/fanfs/secret

# This machine's own address. /ready answers 200 here only while it is active.
admin: 10.0.0.2:9049

mds:
  # The address that clients mount, which keepalived.conf moves. It need not be on this machine yet.
  listen: 10.0.0.1:2049
  # Whichever host is the primary is used. The password comes from PGPASSWORD, or follows `fanfs:`.
  store: postgresql://fanfs@db-1,db-2/fanfs?sslmode=verify-full&sslrootcert=/etc/fanfs/database-ca.pem
  # After a takeover, new opens wait for idle clients, which notice within two thirds of this.
  lease: 15s
  exports:
    - {path: /, clients: [10.0.0.0/16], access: rw}
