# Corral on a Ray cluster: serve run docker/ray.yaml
http_options:
  # Set an API key before making this 0.0.0.0.
  host: 127.0.0.1
  port: 8000

applications:
  - name: corral
    import_path: app.cluster.deployment:build
    args:
      # Ray may build the application on any node, so this path must exist on each.
      config: /etc/corral/corral.toml
    deployments:
      - name: replica
        ray_actor_options:
          # The GPUs that one replica sees; 0 for the CPU alone.
          num_gpus: 1
        # Raise this only if each replica has GPUs of its own.
        max_replicas_per_node: 1
        # Beyond this, requests go to a replica that may have to load the model.
        # The one that holds the fewest models is chosen.
        max_ongoing_requests: 64
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 32
          # A new replica starts with an empty cache, so keep one through a lull.
          downscale_delay_s: 900
