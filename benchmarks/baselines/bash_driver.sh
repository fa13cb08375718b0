#!/bin/bash
# A typical bash driver: two jq calls per call-out, and the same two mounts as flexdriver.
# It checks no identity, runs no fsck and keeps no state.
set -eu

option() { jq -r --arg key "kubernetes.io/$2" '.[$key]' <<<"$1"; }

case $1 in
waitforattach) # DEVICE OPTIONS
    name=$(option "$3" pvOrVolumeName)
    [ -n "$name" ] && [ -b "$2" ]
    jq -cn --arg device "$2" '{status: "Success", device: $device}'
    exit ;;
mountdevice) # STAGING_DIR DEVICE OPTIONS
    type=$(option "$4" fsType)
    [ "$(blkid -p -o value -s TYPE "$3")" = "$type" ]
    mkdir -p "$2"
    mount -t "$type" -o "$(option "$4" readwrite)" "$3" "$2" ;;
mount) # POD_DIR OPTIONS
    mkdir -p "$2"
    mount --bind -o "$(option "$3" readwrite)" "$STAGING_ROOT/$(option "$3" pvOrVolumeName)" "$2" ;;
unmount | unmountdevice)
    umount "$2" ;;
esac
echo '{"status":"Success"}'
