# fanfs for pods, through csi-driver-nfs (https://github.com/kubernetes-csi/csi-driver-nfs).
# It has not been run on a cluster.
#
# The nodes' kernels do the mounting, so export to the nodes' addresses, and let them reach every data server.
# The driver makes a directory under `share` for each claim, as root. So make /kubernetes first, and export it:
#   - {path: /kubernetes, clients: [10.0.0.0/16], access: rw, root_squash: false}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: fanfs
provisioner: nfs.csi.k8s.io
parameters:
  server: 10.0.0.1
  share: /kubernetes
reclaimPolicy: Retain
mountOptions: [vers=4.2, hard, nconnect=4]
---
# The driver does not enforce the size. `fanfs quota set` on the claim's directory does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  storageClassName: fanfs
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
# A directory that exists already, for a claim with `volumeName: datasets` and `storageClassName: ""`.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: datasets
spec:
  capacity: {storage: 100Ti}
  accessModes: [ReadOnlyMany]
  persistentVolumeReclaimPolicy: Retain
  mountOptions: [vers=4.2, hard, nconnect=4, ro]
  csi:
    driver: nfs.csi.k8s.io
    volumeHandle: fanfs-datasets
    volumeAttributes:
      server: 10.0.0.1
      share: /datasets
