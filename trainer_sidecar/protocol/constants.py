"""The paths and environment variables on which the operator, the sidecar, the supervisor and the ranks agree.

The operator also creates pods with the images of earlier releases, so the values that it puts into a pod must not
change. Every Python process in a pod imports this module, so it imports nothing.
"""

# Under the volume that the sidecar shares with the trainer container.
SHARED_MOUNT = "/rtj"
LIBRARY = "lib"
READY_FILE = "ready"
SIDECAR_SOCKET = "sidecar.sock"

# For the trainer container alone: a volume in memory, so that snapshots take none of /dev/shm.
SNAPSHOTS_MOUNT = "/rtj-snapshots"

# For the sidecar alone.
CREDENTIALS_MOUNT = "/var/run/rtj"
TOKEN_FILE = "token"
CA_FILE = "ca.crt"
TOKEN_AUDIENCE = "rtj.dev"
LINK_PATH = "/link"
OPERATOR_URL_ENV = "RTJ_OPERATOR_URL"
CLOUD_PROVIDER_ENV = "RTJ_CLOUD_PROVIDER"  # aws, gcp or azure; unset, no cloud is asked for notices
CLOUD_ENDPOINT_ENV = "RTJ_CLOUD_ENDPOINT"  # a base URL; the chart holds the providers' own

# For the supervisor.
NPROC_ENV = "RTJ_NPROC_PER_NODE"
WARM_START_ENV = "RTJ_WARM_START"
LAUNCHER_ENV = "RTJ_LAUNCHER"  # a `launching.LauncherKind`
MPI_ENV = "RTJ_MPI"  # `launching.MpiOptions`, as a message
INJECTED_ENV = "RTJ_INJECTED"  # set in a pod that another controller runs

# For a command that calls mpirun.
HOSTFILE_ENV = "RTJ_HOSTFILE"

# For the hooks in the user's Python processes.
HANDOFF_ENV = "RTJ_HANDOFF"  # set where a call of torchrun is to be handed to the supervisor
STORE_PORT_ENV = "RTJ_STORE_PORT"  # the port of the supervisor's store, even if the script changes MASTER_PORT
SCRIPT_ENV = "RTJ_SCRIPT"  # set where the command is itself the rank, with no torchrun
ASSUMED_RANK_ENV = "RTJ_ASSUMED_RANK"  # rank, world size and ranks per pod, while the script may prove a launcher
SIGNAL_PIPE_ENV = "RTJ_SIGNAL_PIPE"
TELEMETRY_FILE_ENV = "RTJ_TELEMETRY_FILE"  # the prefix of the paths of a worker's rank files
TELEMETRY_FILE_TAKEN_ENV = "RTJ_TELEMETRY_FILE_TAKEN"  # set for the children of a process that writes a rank file
HANG_SECONDS_ENV = "RTJ_HANG_SECONDS"  # the job's hang timeout at the attempt's start, if it has one
REPORT_SECONDS_ENV = "RTJ_REPORT_SECONDS"  # the interval of its timings at the attempt's start
PROFILE_ENV = "RTJ_PROFILE"  # the folder through which a rank is asked for a profile
TIMING_ENV = "RTJ_TIMING"  # the user's: on, sections (no kernels) or off

# For the ranks. Outside Kubernetes, users may set the last four themselves.
SUPERVISOR_SOCKET_ENV = "RTJ_SUPERVISOR_SOCKET"
ATTEMPT_ENV = "RTJ_ATTEMPT"
JOB_ENV = "RTJ_JOB"  # namespace/name
JOB_UID_ENV = "RTJ_JOB_UID"
STAGE_ENV = "RTJ_STAGE"  # which of the command's calls of torchrun this is, from 1
SNAPSHOTS_ENV = "RTJ_SNAPSHOTS"  # `pod.SnapshotConfig`, as a message
CHECKPOINT_PATH_ENV = "RTJ_CHECKPOINT_PATH"
CHECKPOINT_INTERVAL_ENV = "RTJ_CHECKPOINT_INTERVAL"  # `auto`, or a duration such as 90s
CHECKPOINT_KEEP_ENV = "RTJ_CHECKPOINT_KEEP"
STOP_SIGNAL_ENV = "RTJ_STOP_SIGNAL"  # a name, such as SIGUSR1
