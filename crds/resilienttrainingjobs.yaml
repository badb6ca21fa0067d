# Generated from operator/rtj/api by `make crd`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resilienttrainingjobs.rtj.dev
spec:
  group: rtj.dev
  scope: Namespaced
  names:
    kind: ResilientTrainingJob
    plural: resilienttrainingjobs
    singular: resilienttrainingjob
    shortNames:
    - rtj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Size
      type: integer
      jsonPath: .status.replicas
    - name: Step
      type: integer
      jsonPath: .status.step
    - name: Restarts
      type: integer
      jsonPath: .status.restartsCounted
    - name: Goodput
      type: number
      jsonPath: .status.goodput
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    schema:
      openAPIV3Schema:
        description: A distributed PyTorch training run that is kept going through crashes and preemptions.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: What to train, and how to keep it training.
            properties:
              replicas:
                description: The number of pods. A change makes a running job save and go on at the new size.
                maximum: 10000
                minimum: 1
                type: integer
              elasticPolicy:
                properties:
                  minReplicas:
                    description: 'The fewest pods to train with. Default: 1.'
                    maximum: 10000
                    minimum: 1
                    type: integer
                  multipleOf:
                    description: 'Train only with a multiple of this many pods. Default: 1.'
                    maximum: 10000
                    minimum: 1
                    type: integer
                  sizes:
                    items:
                      maximum: 10000
                      minimum: 1
                      type: integer
                    maxItems: 256
                    minItems: 1
                    type: array
                    description: Train only with one of these numbers of pods.
                type: object
                x-kubernetes-validations:
                - message: takes multipleOf or sizes, not both
                  rule: '!has(self.multipleOf) || !has(self.sizes)'
                description: Train with fewer pods while some are unavailable, and grow back to replicas. Without it the size
                  is fixed.
              spares:
                description: 'Extra pods that are kept warm, to replace a lost pod at once. Default: 0.'
                maximum: 1000
                minimum: 0
                type: integer
              nprocPerNode:
                description: 'Ranks per pod. auto is the trainer''s GPU count, else its Neuron cores, else 1. torchrun''s
                  flag overrides it. Default: auto.'
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be auto, or a number from 1 to 1024
                  rule: 'type(self) == string ? self == ''auto'' : self >= 1 && self <= 1024'
              suspend:
                description: 'Save, and delete the pods until this is false again. Default: false.'
                type: boolean
              launcher:
                properties:
                  kind:
                    enum:
                    - Auto
                    - Torch
                    - Process
                    - MPI
                    - XLA
                    type: string
                    description: 'Torch and XLA run the command once per rank, Process runs it once per pod, and MPI runs
                      it through mpirun. Auto

                      means Torch for `python script.py`. It runs any other command once per pod, and takes over its call
                      of torchrun. Default: Auto.'
                  warmStart:
                    description: 'Fork ranks from a process that has already imported torch. Default: true.'
                    type: boolean
                  independentPods:
                    description: 'Allow each pod to train by itself, as in a sweep. Otherwise the job fails if its pods don''t
                      train together. Default: false.'
                    type: boolean
                  mpi:
                    properties:
                      processes:
                        maximum: 1000000
                        minimum: 1
                        type: integer
                        description: The total number of processes, spread evenly over the pods. By default each pod runs
                          nprocPerNode.
                      flags:
                        description: Extra arguments for mpirun, one word each.
                        items:
                          maxLength: 1024
                          type: string
                        maxItems: 128
                        type: array
                    type: object
                    description: Options for the kind MPI.
                type: object
                x-kubernetes-validations:
                - message: 'mpi needs kind: MPI'
                  rule: '!has(self.mpi) || (has(self.kind) && self.kind == ''MPI'')'
                description: How the command is run to start the ranks.
              checkpoint:
                properties:
                  path:
                    maxLength: 1024
                    pattern: ^/
                    type: string
                    description: A folder on a volume that every pod mounts, for this job alone. Without one, rtj saves nothing.
                  interval:
                    description: 'The time between saves, such as 90s, 10m or 1h. auto derives it from a save''s cost and
                      the fault rate. Default: auto.'
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be auto, or a duration above zero such as 90s, 10m or 1h
                      rule: self == 'auto' || (self.matches(r'^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$') && self.matches('[1-9]'))
                  keep:
                    description: 'How many of the newest checkpoints to keep. Default: 3.'
                    maximum: 10000
                    minimum: 1
                    type: integer
                  snapshots:
                    properties:
                      enabled:
                        description: 'Copy the training state to memory, in each rank''s pod and in a peer''s, so that a fault
                          costs few steps. Default: true.'
                        type: boolean
                      overhead:
                        description: 'The share of training time that snapshots may take. They are taken as often as that
                          allows. Default: 0.01.'
                        maximum: 1
                        minimum: 0.0001
                        type: number
                      memoryLimit:
                        maxLength: 32
                        pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                        type: string
                        description: The memory for snapshots in each pod, such as 8Gi. By default half of the unused memory
                          request.
                    type: object
                    description: Copies of recent state in memory. A change applies from the next attempt.
                type: object
                description: Where and how often checkpoints are saved.
              preemption:
                properties:
                  signal:
                    description: 'The signal that asks a rank to save and stop. Default: SIGTERM.'
                    enum:
                    - SIGTERM
                    - SIGUSR1
                    - SIGUSR2
                    - SIGINT
                    - SIGHUP
                    type: string
                type: object
                description: How the ranks are told that a pod is about to be taken away.
              hangs:
                properties:
                  timeout:
                    description: 'How long training may go without a step or a collective. auto reports a stall after 20 s,
                      and restarts

                      the ranks early only if there is proof that the stall can''t end. Default: auto.'
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be auto, or never, or a duration above zero such as 90s, 10m or 1h
                      rule: self == 'auto' || self == 'never' || (self.matches(r'^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$') && self.matches('[1-9]'))
                type: object
                description: When a job that makes no progress is restarted.
              stragglers:
                properties:
                  action:
                    enum:
                    - Replace
                    - Restart
                    - Stop
                    - Report
                    type: string
                    description: 'What to do about a slow node, after a save: Replace it, Restart in place, Stop (suspend
                      the job), or Report. Default: Replace.'
                  relativeThreshold:
                    description: 'A rank is slow if its speed is below this share of the fastest rank''s. Default: 0.7.'
                    maximum: 0.95
                    minimum: 0
                    type: number
                  individualThreshold:
                    description: 'A rank is slow if its speed is below this share of its own earlier speed. Default: 0.7.'
                    maximum: 0.95
                    minimum: 0
                    type: number
                  relativeScores:
                    description: 'Score each rank against the fastest. Default: true.'
                    type: boolean
                  individualScores:
                    description: 'Score each rank against its own past. Default: true.'
                    type: boolean
                  reportInterval:
                    description: 'The time that one report covers: at least 1s, and at least one step. A slowdown must last
                      two reports. Default: 10s.'
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero such as 90s, 10m or 1h
                      rule: (self.matches(r'^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$') && self.matches('[1-9]'))
                  scoresToLog:
                    description: 'How many of the worst scores, and of the best, the first pod logs for each report. Default:
                      5.'
                    maximum: 100
                    minimum: 0
                    type: integer
                type: object
                description: When a rank counts as slow, and what is done about it.
              preflight:
                properties:
                  enabled:
                    description: 'Check a pod''s GPUs before it first trains, and before it is used again after a fault. Default:
                      true.'
                    type: boolean
                  command:
                    description: 'Your own check, run in the trainer container. A pod that fails it is replaced. Exit code
                      126 or 127, which

                      means that the command could not be run, fails the job.'
                    items:
                      maxLength: 2048
                      type: string
                    maxItems: 32
                    type: array
                  timeout:
                    description: 'Checks that take longer than this count as failed. Default: 2m.'
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration above zero such as 90s, 10m or 1h
                      rule: (self.matches(r'^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$') && self.matches('[1-9]'))
                type: object
                description: How a pod is checked before it trains.
              profiling:
                properties:
                  workers:
                    items:
                      maxLength: 64
                      minLength: 1
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                    description: Glob patterns over the workers' names, which are rank-0, rank-1 and so on.
                  steps:
                    properties:
                      start:
                        description: The first profiled step. Steps count from 1.
                        maximum: 9007199254740991
                        minimum: 1
                        type: integer
                      stop:
                        description: The first step that is no longer profiled.
                        maximum: 9007199254740991
                        minimum: 2
                        type: integer
                    required:
                    - start
                    - stop
                    type: object
                    x-kubernetes-validations:
                    - message: stop must be greater than start
                      rule: self.stop > self.start
                    description: The steps to capture. They can be set or changed while the job runs.
                  options:
                    additionalProperties:
                      maxLength: 512
                      type: string
                    description: Flags of `nsys profile` by name, such as trace, each in place of rtj's own. An empty value
                      leaves one out.
                    maxProperties: 32
                    type: object
                  path:
                    maxLength: 1024
                    pattern: ^/
                    type: string
                    description: The folder for traces, on a volume. The default is profiles under checkpoint.path, else a
                      folder in the pod.
                type: object
                x-kubernetes-validations:
                - message: workers and steps must be set together
                  rule: has(self.workers) == has(self.steps)
                description: Which ranks to profile, and over which steps.
              runPolicy:
                properties:
                  backoffLimit:
                    description: 'How many restarts after crashes and hangs the job may have. Infrastructure faults don''t
                      count. Default: 3.'
                    maximum: 1000000
                    minimum: 0
                    type: integer
                  backoffResetAfter:
                    description: 'Reset the count of restarts after this long without a counted one, if the job has made progress.
                      Default: 10m.'
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be never, or a duration above zero such as 90s, 10m or 1h
                      rule: self == 'never' || (self.matches(r'^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$') && self.matches('[1-9]'))
                  rules:
                    description: What to do about particular errors. The first rule that matches the rank at fault applies.
                    items:
                      properties:
                        action:
                          description: Fail the job at once, restart it as after any crash, or restart it without counting
                            against backoffLimit.
                          enum:
                          - Fail
                          - Restart
                          - RestartFree
                          type: string
                        exitCodes:
                          items:
                            maximum: 255
                            minimum: 1
                            type: integer
                          maxItems: 255
                          minItems: 1
                          type: array
                          description: The culprit's exit code must be one of these. Death by signal N counts as 128 + N.
                        message:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: The incident's message, or the end of the culprit's stderr, must contain this text.
                      required:
                      - action
                      type: object
                      x-kubernetes-validations:
                      - message: needs exitCodes, a message, or both
                        rule: has(self.exitCodes) || has(self.message)
                    maxItems: 32
                    type: array
                  failOnRepeatedError:
                    description: 'Fail the job when it crashes with the same error at the same step twice in a row. Default:
                      false.'
                    type: boolean
                  cleanPodPolicy:
                    description: 'Which pods to delete when the job ends. Running deletes only those still running, so the
                      others'' logs stay. Default: Running.'
                    enum:
                    - None
                    - Running
                    - All
                    type: string
                  activeDeadlineSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Save and fail the job this long after it was created or last resumed.
                  ttlSecondsAfterFinished:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: Delete the job and its pods this long after it ends. Checkpoints stay.
                  placementTimeout:
                    description: 'How long idle pods wait for others that can''t start. They are then deleted for a while,
                      to free their GPUs. Default: auto.'
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be auto, or never, or a duration above zero such as 90s, 10m or 1h
                      rule: self == 'auto' || self == 'never' || (self.matches(r'^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$') && self.matches('[1-9]'))
                  schedulingPolicy:
                    properties:
                      minAvailable:
                        maximum: 10000
                        minimum: 1
                        type: integer
                        description: How many pods must fit before any is placed. It defaults to the job's smallest size.
                      minResources:
                        additionalProperties:
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-int-or-string: true
                        description: The resources that must be free before any pod is placed. It defaults to the requests
                          of minAvailable pods.
                        maxProperties: 32
                        type: object
                      queue:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The Volcano queue. If it is set, the template's schedulerName defaults to volcano.
                      priorityClass:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The priority of Volcano's PodGroup. It defaults to the template's priorityClassName.
                      scheduleTimeoutSeconds:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: How long scheduler-plugins waits for all pods to fit. It is also the default of placementTimeout.
                    type: object
                    description: Create a PodGroup for gang scheduling, with Volcano or scheduler-plugins as the template's
                      schedulerName.
                type: object
                description: When the job is restarted or fails, how it is scheduled, and what is cleaned up when it ends.
              template:
                description: The pod to run. rtj adds its sidecar and sets restartPolicy to Never; the grace period defaults
                  to 120 s.
                properties:
                  spec:
                    description: A pod spec, as in `kubectl explain pod.spec`.
                    properties:
                      containers:
                        description: The container named trainer, or the only one, is the one that trains.
                        items:
                          properties:
                            name:
                              description: The container's name.
                              maxLength: 63
                              type: string
                            command:
                              description: 'What to run: `python train.py`, torchrun, or any command that reaches torchrun.'
                              items:
                                type: string
                              type: array
                          required:
                          - name
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 64
                        minItems: 1
                        type: array
                        x-kubernetes-validations:
                        - message: with several containers, the one that trains must be named trainer
                          rule: size(self) == 1 || self.exists(c, c.name == 'trainer')
                        - message: 'the trainer container must name its command: rtj can''t see an image''s entrypoint'
                          rule: self.all(c, (size(self) > 1 && c.name != 'trainer') || (has(c.command) && size(c.command)
                            > 0))
                    required:
                    - containers
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - spec
                type: object
                x-kubernetes-preserve-unknown-fields: true
            required:
            - replicas
            - template
            type: object
            x-kubernetes-validations:
            - rule: oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || self.template == oldSelf.template
              fieldPath: .template
              message: can be changed only while the job is suspended
            - rule: 'oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || (has(self.nprocPerNode) && type(self.nprocPerNode)
                == int ? int(self.nprocPerNode) : 0) == (has(oldSelf.nprocPerNode) && type(oldSelf.nprocPerNode) == int ?
                int(oldSelf.nprocPerNode) : 0)'
              fieldPath: .nprocPerNode
              message: can be changed only while the job is suspended
            - rule: 'oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || (self.?launcher.?kind.hasValue() ?
                self.launcher.kind : ''Auto'') == (oldSelf.?launcher.?kind.hasValue() ? oldSelf.launcher.kind : ''Auto'')'
              fieldPath: .launcher.kind
              message: can be changed only while the job is suspended
            - rule: oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || self.?launcher.?mpi.?processes.orValue(0)
                == oldSelf.?launcher.?mpi.?processes.orValue(0)
              fieldPath: .launcher.mpi.processes
              message: can be changed only while the job is suspended
            - rule: 'oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || (self.?launcher.?mpi.?flags.hasValue()
                ? self.launcher.mpi.flags : []) == (oldSelf.?launcher.?mpi.?flags.hasValue() ? oldSelf.launcher.mpi.flags
                : [])'
              fieldPath: .launcher.mpi.flags
              message: can be changed only while the job is suspended
            - rule: oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || self.?launcher.?warmStart.orValue(true)
                == oldSelf.?launcher.?warmStart.orValue(true)
              fieldPath: .launcher.warmStart
              message: can be changed only while the job is suspended
            - rule: 'oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || (has(self.checkpoint) && has(self.checkpoint.path)
                ? self.checkpoint.path : '''') == (has(oldSelf.checkpoint) && has(oldSelf.checkpoint.path) ? oldSelf.checkpoint.path
                : '''')'
              fieldPath: .checkpoint.path
              message: can be changed only while the job is suspended
            - rule: oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || self.?runPolicy.?schedulingPolicy.hasValue()
                == oldSelf.?runPolicy.?schedulingPolicy.hasValue()
              fieldPath: .runPolicy.schedulingPolicy
              message: can be changed only while the job is suspended
            - rule: 'oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || (self.?runPolicy.?schedulingPolicy.?queue.hasValue()
                ? self.runPolicy.schedulingPolicy.queue : '''') == (oldSelf.?runPolicy.?schedulingPolicy.?queue.hasValue()
                ? oldSelf.runPolicy.schedulingPolicy.queue : '''')'
              fieldPath: .runPolicy.schedulingPolicy.queue
              message: can be changed only while the job is suspended
            - rule: '!has(self.elasticPolicy) || !has(self.elasticPolicy.minReplicas) || self.replicas >= self.elasticPolicy.minReplicas'
              fieldPath: .replicas
              message: must be at least elasticPolicy.minReplicas
            - rule: '!has(self.elasticPolicy) || !has(self.elasticPolicy.multipleOf) || self.replicas % self.elasticPolicy.multipleOf
                == 0'
              fieldPath: .replicas
              message: must be a multiple of elasticPolicy.multipleOf
            - rule: '!has(self.elasticPolicy) || !has(self.elasticPolicy.sizes) || self.replicas in self.elasticPolicy.sizes'
              fieldPath: .replicas
              message: must be one of elasticPolicy.sizes
          status:
            description: The job's state, and what has happened to it.
            properties:
              phase:
                enum:
                - Pending
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: The job's phase.
              conditions:
                description: One condition for each phase that the job has been in, for `kubectl wait`. Waiting says why pods
                  can't start.
                items:
                  properties:
                    type:
                      description: The name of a phase, or Waiting.
                      type: string
                    status:
                      description: Whether the job is in that phase, or is waiting for pods that can't start.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why, as one word in CamelCase.
                      type: string
                    message:
                      description: Why, as a sentence.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
              attempt:
                description: The number of the newest attempt, from 1. Each start of the ranks is an attempt.
                type: integer
              replicas:
                description: The number of pods that are training.
                type: integer
              spares:
                type: integer
                description: The number of warm pods that are not training, if the job asks for spares.
              selector:
                type: string
                description: The label selector of the job's pods.
              step:
                type: integer
                description: The number of finished steps. Without `Training`, the optimizer's steps since the ranks last
                  started.
              stepsFromOptimizer:
                type: boolean
                description: Set if the script has no `Training`. Then rtj can't tell whether the script resumes or starts
                  over.
              totalSteps:
                type: integer
                description: The step at which the script's loop ends, for scripts that use `Training`.
              checkpointStep:
                type: integer
                description: The step of the newest checkpoint that the job saved or resumed from.
              storedSnapshotStep:
                type: integer
                description: The step of a snapshot newer than the checkpoint, which pods wrote to the checkpoint volume as
                  they exited.
              savedFolders:
                items:
                  properties:
                    path:
                      description: The folder's path.
                      type: string
                    step:
                      description: The step of the newest checkpoint in the folder.
                      type: integer
                    attempt:
                      description: The first attempt that saved in the folder or resumed from it.
                      type: integer
                  required:
                  - path
                  - step
                  - attempt
                  type: object
                type: array
                description: The folders in which the job has checkpoints. If one turns out empty, the job fails rather than
                  start over.
              fixedSize:
                properties:
                  replicas:
                    description: The number of pods.
                    type: integer
                  checkpoints:
                    description: A digest of the template and the checkpoint path. If either changes, the size is no longer
                      fixed.
                    type: string
                  refused:
                    type: integer
                    description: The value of spec.replicas for which the event SizeFixed was last emitted.
                required:
                - replicas
                - checkpoints
                type: object
                description: Set if ranks have weights of their own, so that the checkpoints can't be loaded at another size.
              savesOnStop:
                type: boolean
                description: Whether a request to stop would lose no step, for scripts that use `Training`.
              goodput:
                type: number
                description: 'From 0 to 1: kept steps times the healthy step time, over the time since pods first ran, suspensions
                  aside.'
              seconds:
                properties:
                  kept:
                    description: Time in steps that were kept, and in whatever the script does between and after them.
                    type: number
                  redone:
                    description: Time in steps that were lost, and had to be done again.
                    type: number
                  waiting:
                    description: Time in which a pod that the job needed had no node.
                    type: number
                  starting:
                    description: Time from scheduled pods to the first step, when the job is created or resumed, or calls
                      torchrun again.
                    type: number
                  noticing:
                    description: Time from the last step before a fault until rtj acted on the fault.
                    type: number
                  restarting:
                    description: Time from acting on a fault until training went on, apart from waiting and loading.
                    type: number
                  saving:
                    description: Time for which saves and snapshots held training up.
                    type: number
                  loading:
                    description: Time in loading a snapshot or a checkpoint.
                    type: number
                  slowed:
                    description: Time that steps took beyond the healthy step time, in slow stretches for which a straggler
                      was named.
                    type: number
                type: object
                description: Where the time has gone since the job was created, suspensions aside.
              snapshotSteps:
                type: integer
                description: The number of steps between two snapshots in memory, while snapshots are being taken.
              snapshotsOff:
                type: boolean
                description: Set once a pod has run out of memory. No snapshots are taken until the template changes.
              restartsCounted:
                description: The number of restarts that count against backoffLimit.
                type: integer
              incidents:
                description: The last 20 incidents, oldest first.
                items:
                  properties:
                    time:
                      description: When the operator acted on the fault.
                      format: date-time
                      type: string
                    attempt:
                      type: integer
                      description: The number of the newest attempt at that time.
                    kind:
                      enum:
                      - Crash
                      - Preemption
                      - NodeLost
                      - NodeUnhealthy
                      - Hang
                      - Straggler
                      - Rescale
                      type: string
                      description: What happened.
                    cause:
                      enum:
                      - Code
                      - Memory
                      - Node
                      - Preemption
                      - Workload
                      - Unknown
                      type: string
                      description: What was to blame.
                    counted:
                      description: Whether the restart was counted against backoffLimit.
                      type: boolean
                    rank:
                      type: integer
                      description: The rank that failed first, was slow or was waited for. For a fault of a whole pod, its
                        first rank.
                    victim:
                      type: boolean
                      description: Set if no culprit was found, and `rank` only lost its connection to a peer.
                    node:
                      type: string
                      description: The node of `rank`. For a straggler, it is set only if the node is to blame.
                    section:
                      type: string
                      description: The part of the step in which a straggler was slow.
                    exitCode:
                      type: integer
                      description: 'The exit code of `rank`: 128 + N if it was killed by signal N.'
                    message:
                      description: What was seen, with the end of a failed rank's stderr or a hung rank's stack.
                      type: string
                    action:
                      enum:
                      - Restart
                      - Replace
                      - Fail
                      - Stop
                      - Report
                      type: string
                      description: 'What rtj did: Restart in the same pods, Replace a pod, Fail the job, Stop (suspend) it,
                        or only Report.'
                    replicas:
                      type: integer
                      description: The number of pods that the job went on with, if that changed.
                    stepsLost:
                      type: integer
                      description: Finished steps that had to be done again. Set once training goes on, for scripts that use
                        `Training`.
                    downtimeSeconds:
                      type: number
                      description: The time from the last finished step to the next. If rtj can't see steps, until the ranks
                        ran again.
                    stepSecondsBefore:
                      type: number
                      description: The job's step time with the straggler.
                    stepSecondsAfter:
                      type: number
                      description: The job's step time after rtj acted on the straggler.
                  required:
                  - time
                  - kind
                  - message
                  - action
                  type: object
                type: array
              stragglers:
                properties:
                  scores:
                    description: The five ranks with the worst scores in the newest report, each in its worst section.
                    items:
                      properties:
                        rank:
                          description: The rank.
                          type: integer
                        node:
                          description: The rank's node.
                          type: string
                        section:
                          description: 'The part of the step: data, forward, backward, optimizer, gpu, or one that the script
                            has named.'
                          type: string
                        relative:
                          type: number
                          description: 'From 0 to 1: the fastest rank''s time in that section, divided by this rank''s.'
                        individual:
                          type: number
                          description: 'From 0 to 1: this rank''s best time in that section, divided by its present time.'
                      required:
                      - rank
                      - node
                      - section
                      type: object
                    type: array
                  sections:
                    description: The worst rank of each section.
                    items:
                      properties:
                        rank:
                          description: The rank.
                          type: integer
                        node:
                          description: The rank's node.
                          type: string
                        section:
                          description: 'The part of the step: data, forward, backward, optimizer, gpu, or one that the script
                            has named.'
                          type: string
                        relative:
                          type: number
                          description: 'From 0 to 1: the fastest rank''s time in that section, divided by this rank''s.'
                        individual:
                          type: number
                          description: 'From 0 to 1: this rank''s best time in that section, divided by its present time.'
                      required:
                      - rank
                      - node
                      - section
                      type: object
                    type: array
                  suspects:
                    description: Up to five nodes that are persistently slow, each with its slowest rank.
                    items:
                      properties:
                        rank:
                          description: The rank.
                          type: integer
                        node:
                          description: The rank's node.
                          type: string
                        section:
                          description: 'The part of the step: data, forward, backward, optimizer, gpu, or one that the script
                            has named.'
                          type: string
                        proven:
                          description: 'Whether the node is to blame: it alone got slower, or it stayed slow when its ranks
                            were swapped.'
                          type: boolean
                      required:
                      - rank
                      - node
                      - section
                      type: object
                    type: array
                  workload:
                    description: Up to five ranks that are persistently slow because they have more work.
                    items:
                      properties:
                        rank:
                          description: The rank.
                          type: integer
                        node:
                          description: The rank's node.
                          type: string
                        section:
                          description: 'The part of the step: data, forward, backward, optimizer, gpu, or one that the script
                            has named.'
                          type: string
                      required:
                      - rank
                      - node
                      - section
                      type: object
                    type: array
                  message:
                    type: string
                    description: Why rtj only reports a suspect, or can't name one.
                  move:
                    properties:
                      rank:
                        description: The rank.
                        type: integer
                      node:
                        description: The rank's node.
                        type: string
                      section:
                        description: 'The part of the step: data, forward, backward, optimizer, gpu, or one that the script
                          has named.'
                        type: string
                      action:
                        enum:
                        - Replace
                        - Restart
                        - Stop
                        - Report
                        type: string
                        description: What is done about the rank.
                      nodeRank:
                        description: The node rank of its pod.
                        type: integer
                      proven:
                        description: Whether the node is known to be slow. If not, the move is a test of the node.
                        type: boolean
                      attempt:
                        description: The attempt that the move ends.
                        type: integer
                      partner:
                        type: integer
                        description: In a swap, the node rank of the other pod.
                      before:
                        properties:
                          stepSeconds:
                            description: The step time before the move.
                            type: number
                          curedLag:
                            description: The move has helped if the rank's compute time, divided by the typical rank's, falls
                              below this.
                            type: number
                        required:
                        - stepSeconds
                        - curedLag
                        type: object
                        description: The figures before the move. Set once the ranks have been asked to save and stop.
                      drop:
                        properties:
                          size:
                            description: The number of pods that keep training.
                            type: integer
                          fromSize:
                            type: integer
                            description: The number of pods before the move.
                          evenStepSeconds:
                            description: The step time at which the smaller job is as fast as the job was with the slow node.
                            type: number
                        required:
                        - size
                        - evenStepSeconds
                        type: object
                        description: Set if the job trains with fewer pods until the node is replaced.
                      swap:
                        description: In a swap, the node ranks that the two pods get once the ranks have stopped.
                        items:
                          properties:
                            pod:
                              description: The pod's name.
                              type: string
                            nodeRank:
                              description: The pod's new node rank.
                              type: integer
                          required:
                          - pod
                          - nodeRank
                          type: object
                        type: array
                    required:
                    - rank
                    - node
                    - section
                    - action
                    - nodeRank
                    - proven
                    - attempt
                    type: object
                    description: What rtj is doing about a slow node. Set from the decision to act until the result is known.
                  futileMoves:
                    description: How many moves in a row have not helped. After two, rtj only reports until the job is resumed
                      or resized.
                    type: integer
                  clearedNodeRanks:
                    description: The node ranks that stayed slow on another node, so that their workload is the cause.
                    items:
                      type: integer
                    type: array
                type: object
                description: The worst scores, the slow ranks, and what is being done about them.
              profiling:
                properties:
                  phase:
                    enum:
                    - Waiting
                    - Capturing
                    - Interrupted
                    - Done
                    - Failed
                    type: string
                    description: How far the newest request has got. Interrupted means that training ended or restarted within
                      its steps.
                  message:
                    type: string
                    description: What went wrong, or what the traces lack.
                  path:
                    description: The folder of the traces.
                    type: string
                  workers:
                    description: The patterns that were asked for. Empty once the request is taken out of the spec.
                    items:
                      type: string
                    type: array
                  steps:
                    properties:
                      start:
                        description: The first profiled step. Steps count from 1.
                        maximum: 9007199254740991
                        minimum: 1
                        type: integer
                      stop:
                        description: The first step that is no longer profiled.
                        maximum: 9007199254740991
                        minimum: 2
                        type: integer
                    required:
                    - start
                    - stop
                    type: object
                    x-kubernetes-validations:
                    - message: stop must be greater than start
                      rule: self.stop > self.start
                    description: The steps that were asked for.
                  tracedWorkers:
                    description: How many workers have written a trace.
                    type: integer
                  traces:
                    description: The first 16 traces. Any others are in the same folder.
                    items:
                      properties:
                        worker:
                          description: The worker that was profiled.
                          type: string
                        pod:
                          description: The worker's pod.
                          type: string
                        path:
                          description: 'The file, as the trainer container sees it: .nsys-rep from Nsight Systems, .json from
                            torch.profiler.'
                          type: string
                        firstStep:
                          description: The first step in the trace.
                          type: integer
                        lastStep:
                          description: The last whole step in the trace.
                          type: integer
                      required:
                      - worker
                      - pod
                      - path
                      - firstStep
                      - lastStep
                      type: object
                    type: array
                  attempt:
                    description: The newest attempt that reached the requested steps.
                    type: integer
                  tries:
                    description: How many attempts have reached the requested steps.
                    type: integer
                required:
                - path
                - steps
                type: object
                description: The progress of spec.profiling, and where the traces are.
              defaults:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                description: The cluster's defaults as they were when the job was created or last resumed. The spec overrides
                  them.
              sidecarImage:
                type: string
                description: The sidecar's image in all pods of the job. It is chosen when the job is created or resumed.
              strikes:
                description: The recent faults that were blamed on the job's nodes, oldest first.
                items:
                  properties:
                    node:
                      description: The node's name.
                      type: string
                    time:
                      description: When the fault was blamed on the node.
                      format: date-time
                      type: string
                    reason:
                      description: What the fault was.
                      type: string
                    quarantinedUntil:
                      format: date-time
                      type: string
                      description: 'Set if the node is quarantined: until then, new pods of the namespace''s jobs avoid it.'
                  required:
                  - node
                  - time
                  - reason
                  type: object
                type: array
              doomedNodes:
                description: The nodes for which a pod of this job has had a notice from the cloud.
                items:
                  properties:
                    node:
                      description: The node's name.
                      type: string
                    until:
                      description: Until when the job's new pods avoid the node.
                      format: date-time
                      type: string
                  required:
                  - node
                  - until
                  type: object
                type: array
              startTime:
                format: date-time
                type: string
                description: When the job was created or last resumed.
              completionTime:
                format: date-time
                type: string
                description: When the job succeeded or failed.
              updateTime:
                format: date-time
                type: string
                description: When this status was written.
              current:
                properties:
                  state:
                    enum:
                    - Live
                    - Finished
                    - Ended
                    type: string
                    description: Live while the ranks may run. Then Finished if they all trained to the end, and otherwise
                      Ended.
                  size:
                    description: The number of pods in the attempt.
                    type: integer
                  wanted:
                    type: integer
                    description: The value of spec.replicas when the attempt began, if that was more than its size.
                  masterAddr:
                    description: 'The attempt''s MASTER_ADDR: the address of its store.'
                    type: string
                  masterPort:
                    description: The attempt's MASTER_PORT.
                    type: integer
                  noticeTime:
                    format: date-time
                    type: string
                    description: When a pod of the attempt first came under a preemption notice.
                  troubleTime:
                    format: date-time
                    type: string
                    description: Since when the operator has been waiting to learn which rank or node made the ranks fail.
                  warningSigns:
                    description: The number of node signals on the attempt's nodes that only warn. A save is requested whenever
                      it rises.
                    type: integer
                  advisedSaves:
                    description: 'How many saves rtj has requested: for new node signals that warn, and before it moves a
                      straggler.'
                    type: integer
                  exitedPods:
                    description: The number of pods whose ranks have all exited. It is counted only while the other pods stall.
                    type: integer
                  exitTime:
                    format: date-time
                    type: string
                    description: When exitedPods last rose.
                  stop:
                    properties:
                      incident:
                        description: Whether the newest incident is the reason for the stop.
                        type: boolean
                      since:
                        description: When the ranks were asked to stop.
                        format: date-time
                        type: string
                      deadline:
                        description: When the ranks are killed, whether or not they have saved.
                        format: date-time
                        type: string
                    required:
                    - incident
                    - since
                    - deadline
                    type: object
                    description: Set once the ranks have been asked to save and stop.
                  writeTime:
                    format: date-time
                    type: string
                    description: Since when the pods have been kept only so that they can write their snapshots to the checkpoint
                      volume.
                required:
                - state
                - size
                - masterAddr
                - masterPort
                type: object
                description: 'Internal: the newest attempt.'
              staffing:
                properties:
                  relabel:
                    description: The pods that have a new node rank, and whose label has not been updated yet.
                    items:
                      properties:
                        pod:
                          description: The pod's name.
                          type: string
                        nodeRank:
                          description: The pod's new node rank.
                          type: integer
                      required:
                      - pod
                      - nodeRank
                      type: object
                    type: array
                  enoughSince:
                    format: date-time
                    type: string
                    description: Since when enough pods have been warm for the job to start or grow, while it waits for more
                      or for stability.
                  warmUpSeconds:
                    type: number
                    description: How long pods took from getting a node to being warm, the last time that all of the job's
                      pods were new.
                  release:
                    properties:
                      time:
                        description: When the idle pods were deleted.
                        format: date-time
                        type: string
                      until:
                        description: When the pods are created again, at the latest.
                        format: date-time
                        type: string
                      kept:
                        description: The number of pods that go on training meanwhile.
                        type: integer
                      forRoom:
                        description: Whether the nodes were full. If so, the pods are created again as soon as there is room.
                        type: boolean
                    required:
                    - time
                    - until
                    - kept
                    - forRoom
                    type: object
                    description: Set while the job has deleted idle pods, so that other jobs can use their nodes.
                  releases:
                    description: How often the job has deleted its idle pods since its last attempt began.
                    type: integer
                  toldReason:
                    type: string
                    description: The reason in the newest Waiting event.
                  toldTime:
                    format: date-time
                    type: string
                    description: When the newest Waiting event was emitted.
                  queueGroup:
                    properties:
                      name:
                        description: The name of the pod group, and of Kueue's Workload.
                        type: string
                      labels:
                        additionalProperties:
                          type: string
                        description: Kueue's labels for the queue, and for the priority class if there is one.
                        type: object
                      size:
                        description: The number of pods in the group.
                        type: integer
                      templateHash:
                        description: A digest of the template of the group's pods.
                        type: string
                    required:
                    - name
                    - labels
                    - size
                    - templateHash
                    type: object
                    description: The Kueue pod group that new pods join.
                type: object
                description: 'Internal: changes of node ranks, the Kueue pod group, and the state of waiting for pods.'
              templateHash:
                type: string
                description: 'Internal: a digest of the template to which handsOff, stagesDone and commands apply.'
              handsOff:
                description: 'Internal: whether the command has been seen to call torchrun.'
                type: boolean
              stagesDone:
                description: 'Internal: how many of the command''s calls of torchrun have finished on every pod.'
                type: integer
              commands:
                properties:
                  round:
                    description: Rises whenever the commands must run again, since what they found, such as the newest checkpoint,
                      may be old.
                    type: integer
                  started:
                    description: The newest attempt in which the pods' calls of torchrun agreed, so that the ranks could start.
                    type: integer
                  resumingStage:
                    description: The call of torchrun, from 1, whose ranks resume through rtj. The command need not run again
                      for those.
                    type: integer
                  disagreements:
                    description: How many rounds in a row the pods have disagreed about where to resume.
                    type: integer
                  retryTime:
                    format: date-time
                    type: string
                    description: When the commands run again after a disagreement.
                  falseStarts:
                    description: How many attempts in a row were ended, without a fault, to start the command in another way.
                    type: integer
                  perPod:
                    description: Whether the script starts its own ranks, and so is run once in each pod.
                    type: boolean
                  cold:
                    description: Whether the ranks start cold, because the script turned out to be unsafe to fork after they
                      had started.
                    type: boolean
                  ownStore:
                    description: Whether the script opens its own store on MASTER_PORT, so that rtj leaves that port free.
                    type: boolean
                type: object
                description: 'Internal: how and when the pods run their commands.'
              recovery:
                properties:
                  attempt:
                    description: The attempt that the incident ended.
                    type: integer
                  since:
                    description: When training paused.
                    format: date-time
                    type: string
                  step:
                    type: integer
                    description: The step that training had reached.
                required:
                - attempt
                - since
                type: object
                description: 'Internal: set from an incident until training goes on.'
              ledger:
                properties:
                  since:
                    format: date-time
                    type: string
                    description: Since when wall time has been counted. Unset while the job is suspended.
                  earlierSeconds:
                    description: The wall time before the last suspension.
                    type: number
                  baseStep:
                    type: integer
                    description: The step from which steps are valued at stepSeconds.
                  baseSeconds:
                    description: The value, in seconds, of the steps that were kept before baseStep.
                    type: number
                  stepSeconds:
                    type: number
                    description: 'The healthy step time: the lowest running median seen at this size.'
                  stepSamples:
                    description: The number of steps that stepSeconds was measured over.
                    type: integer
                  share:
                    description: The size at which an elastic job trains, as a fraction of spec.replicas.
                    type: number
                  faults:
                    description: The number of faults that have sent the job back to a checkpoint. The time between saves
                      is derived from it.
                    type: integer
                  training:
                    description: Which of the script's `Training`s the steps belong to, from 1. It is 0 between two calls
                      of torchrun.
                    type: integer
                type: object
                description: 'Internal: what goodput is computed from.'
              books:
                properties:
                  until:
                    description: The time up to which status.seconds is final.
                    format: date-time
                    type: string
                  use:
                    enum:
                    - kept
                    - waiting
                    - starting
                    - restarting
                    type: string
                    description: The field of status.seconds in which the time since `until` is counted, until more is known.
                  openSeconds:
                    description: How much time since `until` has been counted.
                    type: number
                  attempt:
                    description: The newest attempt whose loading has been counted.
                    type: integer
                  step:
                    type: integer
                    description: The step that had been reached at `until`.
                  savingSeconds:
                    description: The time that the attempt had spent on saves by `until`.
                    type: number
                  lagSeconds:
                    description: The time that the latest slow steps took beyond the healthy step time, while no straggler
                      is named.
                    type: number
                  stepSeconds:
                    type: number
                    description: 'The time for which each of the latest steps was counted as kept: at most the healthy step
                      time.'
                required:
                - until
                - use
                type: object
                description: 'Internal: how far status.seconds has been counted.'
              pauses:
                properties:
                  count:
                    description: The most pauses, such as saves and evaluations, that one attempt has had.
                    type: integer
                  longestSeconds:
                    description: The length of the longest pause.
                    type: number
                  longestIdleSeconds:
                    description: The longest time for which a rank was idle during a pause.
                    type: number
                  stallTime:
                    format: date-time
                    type: string
                    description: When the present stall began. Set once the event Stalled has been emitted.
                type: object
                description: 'Internal: the job''s pauses, from which the timeout for hangs is derived.'
              budget:
                properties:
                  step:
                    type: integer
                    description: The step at which the last attempt ended.
                  reach:
                    description: 'How far the last attempt got: its step, or its seconds of training if rtj can''t see steps.'
                    type: integer
                  checkpointStep:
                    type: integer
                    description: The newest step that had been saved or resumed from when the last attempt ended.
                  error:
                    type: string
                    description: A digest of the error that ended the last attempt.
                  repeats:
                    description: How many attempts in a row have ended with the same error at the same step.
                    type: integer
                  chargeTime:
                    format: date-time
                    type: string
                    description: When a restart was last counted against backoffLimit.
                  chargeReach:
                    description: How far the job had got when a restart was last counted.
                    type: integer
                  fruitless:
                    description: The number of restarts that were not counted since the job last made progress.
                    type: integer
                  stepless:
                    description: The number of counted restarts since the job last finished a step.
                    type: integer
                  podToReplace:
                    type: string
                    description: A pod that is to be replaced, because its rank has failed again before finishing a step.
                  nonFiniteStep:
                    type: integer
                    description: The step at which the weights were last found not to be finite.
                  nonFiniteTime:
                    format: date-time
                    type: string
                    description: When the weights were last found not to be finite.
                  retryTime:
                    format: date-time
                    type: string
                    description: The end of the backoff, before which no attempt starts.
                type: object
                description: 'Internal: how the last attempts ended, from which the backoff is derived.'
            type: object
