# An autoscaling Ray cluster on AWS, with an MLflow server on its head node. See docs/clusters.md.
# Fill in every REPLACE, then:
#
#   ray up cluster.yaml
#   ray attach cluster.yaml -p 8265 -p 5000     # keep this open: it forwards the dashboard and MLflow over SSH
#   hedgerules submit train data.path=s3://BUCKET/table/ tracking.uri=http://127.0.0.1:5000 output=out
#   ray down cluster.yaml

cluster_name: hedgerules
max_workers: 16
upscaling_speed: 16.0  # A job asks for all its nodes at once.
idle_timeout_minutes: 5

# `ray up` copies ~/.ray/auth_token to every node, and creates it first if you have none.
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  use_internal_ips: true  # Reach the nodes over your VPN or from a bastion host.

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-cpu
  container_name: ray
  run_options:
    - --ulimit nofile=65536:65536

available_node_types:
  head:
    resources: {CPU: 0}  # The head runs drivers and MLflow. Shards go to the workers.
    node_config:
      InstanceType: m7i.xlarge
      # Ubuntu 24.04 for amd64 in your region. Without this key Ray takes an Ubuntu 18.04 image. To look it up:
      #   aws ssm get-parameter --name /aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      ImageId: &image ami-REPLACE
      # May launch workers (EC2, iam:PassRole), read the tables and write MLflow's files.
      IamInstanceProfile: {Name: REPLACE-head-profile}
      # A private subnet with a way out, such as a NAT gateway.
      SubnetIds: &subnets [subnet-REPLACE]
      # Let in all traffic from this group itself, SSH from your own addresses, and nothing else.
      # Without this key Ray makes a group that opens SSH to the whole internet.
      SecurityGroupIds: &groups [sg-REPLACE]
      MetadataOptions: &metadata {HttpTokens: required}
      BlockDeviceMappings: &disks
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  worker:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: m7i.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}  # A lost node's shards are rebuilt on the others.
      IamInstanceProfile: {Name: REPLACE-worker-profile}  # May read the tables, and write scored parts.
      SubnetIds: *subnets
      SecurityGroupIds: *groups
      MetadataOptions: *metadata
      BlockDeviceMappings: *disks

head_node_type: head

file_mounts: {}
initialization_commands:
  - command -v docker || (cloud-init status --wait; sudo apt-get update -qq && sudo apt-get install -qq docker.io)
  - sudo usermod -aG docker ubuntu

# Only the dependencies: `hedgerules submit` sends hedgerules itself with each job.
setup_commands:
  - >-
    pip install
    chardet==7.9.0 clevercsv==0.8.5 deltalake==1.8.0 filelock==4.7.0 flask==3.1.3 hydra-core==1.3.8
    jinja2==3.1.6 joblib==1.6.0 llvmlite==0.50.0 markupsafe==3.0.4 matplotlib==3.11.2 mlflow==3.19.0 msgspec==0.23.0
    numba==0.68.1 numpy==2.5.5 omegaconf==2.3.1 onnx==1.24.0 pandas==3.1.2 psutil==7.2.2 pyarrow==26.0.1
    python-calamine==0.12.0 pyyaml==6.0.5 "ray[default]==2.61.0" requests==2.34.2 scikit-learn==1.10.0 scipy==1.18.1
    sqlalchemy==2.1.11 threadpoolctl==3.8.0 tqdm==4.70.2 uvicorn==0.59.1 wcwidth==0.9.7
head_setup_commands:
  - pip install boto3==1.45.15
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  # MLflow, on the head's loopback. This SQLite store ends with the head node: to keep runs after `ray down`, give a
  # database's URI here, or remove this command and point tracking.uri at a server of your own.
  - >-
    MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI= MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    setsid nohup mlflow server --host 127.0.0.1 --port 5000 --workers 1
    --backend-store-uri sqlite:///$HOME/mlflow.db --artifacts-destination s3://REPLACE-bucket/mlflow
    > $HOME/mlflow.log 2>&1 & true

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
