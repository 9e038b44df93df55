aggregator:
  template: src.federation.BriskAggregator
  settings:
    rounds_to_train: 3
    init_state_path: save/init.pbuf
    best_state_path: save/best.pbuf
    last_state_path: save/last.pbuf
    persist_checkpoint: false
    db_store_rounds: 2

collaborator:
  template: openfl.component.Collaborator
  settings:
    use_delta_updates: true

data_loader:
  template: src.federation.Readings

task_runner:
  template: src.federation.Regression

network:
  settings:
    agg_addr: 127.0.0.1
    agg_port: 50551
    use_tls: false
    require_client_auth: false
    client_reconnect_interval: 1

assigner:
  template: openfl.component.RandomGroupedAssigner
  settings:
    task_groups:
      - name: learning
        percentage: 1.0
        tasks: [train]

tasks:
  train:
    function: train
    kwargs: {}
    # The guard. Without these two lines, the model is NaN from round 1 on.
    aggregation_type:
      template: firstfault.guards.openfl.GuardedAggregation
