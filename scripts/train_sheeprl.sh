#!/usr/bin/env bash
# Trains a very small DreamerV3 on the examples' slider with sheeprl, into the given folder. It takes a minute or two.
set -euo pipefail
PYTHONPATH=$(cd "$(dirname "$0")/../examples" && pwd)
export PYTHONPATH
mkdir -p "$1"
cd "$1"
sheeprl exp=dreamer_v3 env=gym env.id=stand_ins.tasks:Slider-v0 root_dir=slider run_name=small env.num_envs=1 env.sync_env=True env.capture_video=False \
    fabric.accelerator=cpu metric.log_level=0 \
    buffer.size=20000 buffer.checkpoint=False buffer.memmap=False checkpoint.every=1000000 checkpoint.save_last=True \
    algo.total_steps=7000 algo.learning_starts=5000 algo.replay_ratio=0.6 algo.run_test=False algo.horizon=6 algo.gamma=0.85 \
    algo.actor.optimizer.lr=2e-3 algo.critic.optimizer.lr=3e-3 algo.world_model.kl_regularizer=0.01 \
    algo.per_rank_batch_size=24 algo.per_rank_sequence_length=6 algo.dense_units=48 algo.mlp_layers=1 \
    'algo.mlp_keys.encoder=[state]' 'algo.mlp_keys.decoder=[state]' 'algo.cnn_keys.encoder=[]' 'algo.cnn_keys.decoder=[]' \
    algo.world_model.optimizer.lr=8e-3 algo.world_model.stochastic_size=8 algo.world_model.discrete_size=8 \
    algo.world_model.recurrent_model.recurrent_state_size=48 \
    algo.world_model.transition_model.hidden_size=48 algo.world_model.representation_model.hidden_size=48
