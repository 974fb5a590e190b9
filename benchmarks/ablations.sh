#!/usr/bin/env bash
# Both papers' ablations at compact size and equal steps: benchmarks/ablations.sh lung|mr OUT
set -euo pipefail
data=$(dirname "$0")/../../shared/data
out=$2

if [ "$1" = lung ]; then
    networks=(TransResSEUnet2.5D Unet2D Unet2.5D Unet3D ResSEUnet3D ResSEUnet2.5D)
    folds=(0)
    options=(
        lung-ct-compact --data "$data/lung-train" --set schedule.steps=600
        --set 'task.spacing_zyx_mm=[3.0,3.0,3.0]' --set 'task.window_zyx=[32,128,128]'
        --set 'schedule.crop_zyx=[16,64,64]' --set data.validation_share=0.25
        --set 'task.clean_up={threshold=0.3,min_volume_cc=0.5,min_confidence=0.6}'
        --set schedule.deep_supervision=false --set schedule.settle_from=0.8
        --set task.scout_zyx= --set task.second_looks=0 --set schedule.calibration_crops=0
        --set 'mix={real=0.27,synthetic=0.26,transplanted=0.08,mistaken=0.15,anywhere=0.21}'
    )
else
    networks=(DCTR-U-Net U-Net DR-U-Net RT-U-Net)
    folds=(0 1 2)
    options=(npc-mr-compact --data "$data/mr-train" --set schedule.steps=1200 --folds 3)
fi

for network in "${networks[@]}"; do
    for fold in "${folds[@]}"; do
        oncontour train "${options[@]}" --set "network=$network-compact" --fold "$fold" \
            --set schedule.validations=1 --cache "$out/cases" --out "$out/$network"
    done
done
oncontour compare "${networks[@]/#/$out/}"
