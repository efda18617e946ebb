#!/bin/sh
# Fails if ptxas, in compiling any of the given objects, spilled registers or serialised wgmma. It
# reports the second as mere information, so no compiler flag can make that an error.
status=0
count=0
for object; do
  case $object in *.cu.o) ;; *) continue ;; esac
  count=$((count + 1))
  grep -H -e 'Registers are spilled' -e 'Potential Performance Loss' "$object.report"
  # 1 means no match. A missing report gives 2.
  [ $? = 1 ] || status=1
done
if [ $status = 0 ] && [ $count -gt 0 ]; then
  echo "accepted $count CUDA objects"
else
  echo "refused"
  exit 1
fi
