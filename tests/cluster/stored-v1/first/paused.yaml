name: paused
slurm: {requeue: false}
command: echo ran >> "$SGANG_CHECKPOINT_DIR/model"; [ "$(wc -l < "$SGANG_CHECKPOINT_DIR/model")" -gt 1 ] || exit 75
restart: {requeue: 1, requeue_on_exit: [75]}
