model_metrics:
  counter:
  - dimensions:
    - model
    name: tierserve_batches_total
    unit: count
  - dimensions:
    - model
    name: tierserve_examples_total
    unit: count
  - dimensions:
    - model
    - submodule
    name: tierserve_submodule_seconds_total
    unit: seconds
  - dimensions:
    - model
    name: tierserve_ssd_hits_total
    unit: count
  - dimensions:
    - model
    name: tierserve_ssd_reads_total
    unit: count
  - dimensions:
    - model
    name: tierserve_rows_written_total
    unit: count
  - dimensions:
    - model
    - status
    name: tierserve_refusals_total
    unit: count
  gauge:
  - dimensions:
    - model
    name: tierserve_version
    unit: count
  - dimensions:
    - model
    name: tierserve_version_age_seconds
    unit: seconds
  - dimensions:
    - model
    name: tierserve_log_bytes
    unit: bytes
  - dimensions:
    - model
    name: tierserve_replica_lag_messages
    unit: count
  - dimensions:
    - model
    name: tierserve_replica_following
    unit: count
ts_metrics:
  counter:
  - dimensions:
    - Level
    - Hostname
    name: Requests2XX
    unit: count
  - dimensions:
    - Level
    - Hostname
    name: Requests4XX
    unit: count
  - dimensions:
    - Level
    - Hostname
    name: Requests5XX
    unit: count
  - dimensions: &id001
    - model_name
    - model_version
    - hostname
    name: ts_inference_requests_total
    unit: count
  - dimensions: *id001
    name: ts_inference_latency_microseconds
    unit: microseconds
  - dimensions: *id001
    name: ts_queue_latency_microseconds
    unit: microseconds
