#!/busybox sh
# The first process of the guest that `cargo xtask guest-test` boots. It runs /job on the host's files.
/busybox mkdir -p /bin /proc /host /changes /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin

depmod
modprobe -a virtio_pci 9pnet_virtio 9p overlay
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mkdir -p /new/dev/shm /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
mount -t devpts devpts /new/dev/pts
mount -t tmpfs tmpfs /new/run
ip link set lo up
cp /busybox /job /new/run/

uname -sr
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root CI=1 NO_COLOR=1
exec /busybox switch_root /new /bin/sh -c 'sh /run/job; printf "\nguest status $?\n"; /run/busybox poweroff -f'
