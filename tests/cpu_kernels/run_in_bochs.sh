#!/usr/bin/env bash
# Usage: run_in_bochs.sh PROGRAM [ARGS]
#
# Runs a statically linked x86-64 Linux program on an emulated CPU that has AVX-512 and
# AVX512_BF16, in a one-core guest with 1 GiB of memory and no network. Prints what the program
# wrote to stdout and stderr, and exits with its status: 124 on a timeout, 125 if it did not run.
#
# On Debian 13:
#   apt install bochs bochs-term bochsbios vgabios busybox-static isolinux syslinux-common \
#     xorriso linux-image-cloud-amd64
# Debian 12's Bochs is too old. Bochs 3.0 built from source also runs faster than the package:
#   ./configure --enable-x86-64 --enable-avx --enable-evex --enable-all-optimizations --with-nogui
#   make
# Then set BOCHS to the binary, BOCHS_DISPLAY=nogui, and BOCHS_BIOS and BOCHS_VGA_BIOS to the ROMs.
#
# Bochs 3.0 computes the upper half of VCVTNE2PS2BF16 wrongly, which fails the tests of avx512_bf16.
# Either test avx512 alone with BOCHS_CPU=corei7_skylake_x, or mend that instruction in Bochs's
# cpu/avx/avx512_bf16.cc, where `op1.vmm32u(n)` must be `op1.vmm32u(n - DWORD_ELEMENTS(len))`.
set -euo pipefail

: "${BOCHS:=bochs}"
: "${BOCHS_CPU:=sapphire_rapids}" # corei7_skylake_x has AVX-512 without BF16
: "${BOCHS_TIMEOUT:=600}"         # seconds, boot included
: "${BOCHS_DISPLAY:=term}"
: "${BOCHS_BIOS:=\$BXSHARE/BIOS-bochs-latest}" # Bochs expands $BXSHARE to its data directory
: "${BOCHS_VGA_BIOS:=\$BXSHARE/VGABIOS-lgpl-latest}"
: "${BOCHS_KERNEL:=$(printf '%s\n' /boot/vmlinuz-* | sort -V | tail -n 1)}"
: "${ISOLINUX:=/usr/lib/ISOLINUX/isolinux.bin}"
: "${LDLINUX:=/usr/lib/syslinux/modules/bios/ldlinux.c32}"

die() { echo "${0##*/}: $1" >&2; exit "${2:-125}"; }
is_dynamic() { [[ $(ldd "$1" 2>&1) == *'=>'* ]]; }

(($#)) || die "usage: ${0##*/} PROGRAM [ARGS]"
[[ -f $1 && -x $1 ]] || die "$1 is not an executable file"
! is_dynamic "$1" || die "$1 is dynamically linked: link it with -static"
command -v "$BOCHS" >/dev/null || die "install Bochs 3.0 or later (see the top of $0), or set BOCHS"
[[ $("$BOCHS" --help cpu 2>&1 </dev/null) == *"$BOCHS_CPU"* ]] ||
  die "$BOCHS has no CPU model $BOCHS_CPU: install Bochs 3.0 or later (see the top of $0)"
command -v xorriso >/dev/null || die "install xorriso"
busybox=$(command -v busybox) && ! is_dynamic "$busybox" || die "install busybox-static"
[[ -r $BOCHS_KERNEL ]] || die "install linux-image-cloud-amd64, or set BOCHS_KERNEL to a vmlinuz"
[[ -r $ISOLINUX && -r $LDLINUX ]] ||
  die "install isolinux and syslinux-common, or set ISOLINUX and LDLINUX"

work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null && wait; rm -rf "$work"' EXIT
mkdir -p "$work"/{iso,root/{dev,proc,sys,tmp}}
cp "$busybox" "$work/root/busybox"
cp "$1" "$work/root/program"
shift
touch "$work/root/args" "$work"/{console,output,log}
(($# == 0)) || printf '%s\0' "$@" >"$work/root/args"

# The first serial port carries the kernel's messages and the status, the second the output.
cat >"$work/root/init" <<'END'
#!/busybox sh
/busybox mount -t devtmpfs dev /dev
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sys /sys
/busybox stty -F /dev/ttyS1 115200 raw
set --
while IFS= read -r -d '' arg; do set -- "$@" "$arg"; done </args
{ /program "$@" </dev/null 2>&1; echo $? >/status; } | /busybox cat >/dev/ttyS1
echo "program status $(/busybox cat /status)"
/busybox stty sane # returns once the console has drained
/busybox reboot -f
END
chmod +x "$work/root/init"
(cd "$work/root" && find . | "$busybox" cpio -o -H newc -R 0:0 >../iso/initrd 2>/dev/null)

cp "$BOCHS_KERNEL" "$work/iso/linux"
cp "$ISOLINUX" "$LDLINUX" "$work/iso"
options=(
  # A reboot or a kernel panic ends in a triple fault, which stops Bochs.
  console=ttyS0,115200 reboot=t panic=-1
  # Linux crashes or hangs on Bochs's Sapphire Rapids with ACPI, AMX or FSRM.
  acpi=off clearcpuid=amx_tile,fsrm,aperfmperf
  # The rest shortens the boot.
  quiet pci=off intel_pstate=disable idle=halt mitigations=off nokaslr no5lvl init_on_alloc=0
  lsm=capability cryptomgr.notests
  initcall_blacklist=trace_eval_init,tracer_init_tracefs,init_kprobe_trace,i8042_init
)
echo "default linux initrd=initrd ${options[*]}" >"$work/iso/isolinux.cfg"
xorriso -report_about sorry -as mkisofs -o "$work/boot.iso" -b isolinux.bin -no-emul-boot \
  -boot-load-size 4 -boot-info-table "$work/iso" 2>"$work/log" || die "$(cat "$work/log")"

cat >"$work/bochsrc" <<END
cpu: model=$BOCHS_CPU, ips=100000000, reset_on_triple_fault=0
memory: guest=1024, host=1024
romimage: file="$BOCHS_BIOS", options=fastboot
vgaromimage: file="$BOCHS_VGA_BIOS"
display_library: $BOCHS_DISPLAY
log: "$work/log"
ata0-master: type=cdrom, path="$work/boot.iso", status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev="$work/console"
com2: enabled=1, mode=file, dev="$work/output"
speaker: enabled=0
panic: action=fatal
END
TERM=dumb timeout --foreground -s KILL "$BOCHS_TIMEOUT" "$BOCHS" -q -f "$work/bochsrc" \
  </dev/null &>"$work/screen" &
wait $! || stopped=$?

cat "$work/output"
status=$(sed -n 's/^program status \([0-9]*\).*/\1/p' "$work/console")
[[ -z $status ]] || exit "$status"
((${stopped:-0} != 137)) || die "timed out after $BOCHS_TIMEOUT s (BOCHS_TIMEOUT)" 124
tail -n 12 "$work"/{console,log,screen} >&2
die "the guest stopped before the program finished"
