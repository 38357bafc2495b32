# A Ray cluster on AWS: a head that only drives, and spot GPU and CPU workers that come and go.
# docs/clusters.md says what to set first. Run `ray up` from this folder.
cluster_name: probe-farm
max_workers: 20
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.2xlarge
      # Your region's Deep Learning Base GPU AMI. Ray's default has too old a driver for torch.
      ImageId: &image ami-SET-THIS
      IamInstanceProfile: &role {Name: probe-farm}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {GPU: 8, CPU: 192}
    node_config:
      InstanceType: p5.48xlarge  # eight H100s of 80 GB; a full fine-tune of 7B takes two
      InstanceMarketOptions: {MarketType: spot}
      # A node keeps a copy of each fine-tune that it has used, and a full one of 7B is 28 GB.
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 2500, VolumeType: gp3}}
      ImageId: *image
      IamInstanceProfile: *role
  cpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config:
      InstanceType: r6i.4xlarge  # 8 GB for each probe worker
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      ImageId: *image
      IamInstanceProfile: *role

file_mounts:
  ~/probe-farm: .
  # For gated models:
  # ~/.cache/huggingface/token: ~/.cache/huggingface/token
rsync_filter: [.gitignore]
rsync_exclude: ["**/.git"]

setup_commands:
  # For the vLLM back end, install "$HOME/probe-farm[vllm]", and pin transformers==5.19.0.
  - >-
    pip install --constraint ~/probe-farm/constraints.txt
    "ray[default]==2.61.0" transformers==5.27.1 "$HOME/probe-farm"
head_setup_commands:
  - pip install "boto3>=1.34,<2"

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
