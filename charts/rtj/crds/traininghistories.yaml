# Generated from operator/rtj/api by `make crd`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: traininghistories.rtj.dev
spec:
  group: rtj.dev
  scope: Namespaced
  names:
    kind: TrainingHistory
    plural: traininghistories
    singular: traininghistory
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        description: The history of the job with the same name, for `rtj report`. The operator writes it.
        type: object
        properties:
          history:
            description: The job's progress, scores and incidents.
            properties:
              version:
                description: The format of this record.
                type: integer
              points:
                description: The job's progress, oldest first. The points are thinned evenly as the job grows older.
                items:
                  properties:
                    time:
                      description: When the operator recorded the point.
                      format: date-time
                      type: string
                    attempt:
                      description: The newest attempt.
                      type: integer
                    replicas:
                      description: The number of pods that were training.
                      type: integer
                    step:
                      type: integer
                      description: The number of finished steps, for scripts that use `Training`.
                  required:
                  - time
                  - attempt
                  - replicas
                  type: object
                type: array
              frames:
                description: The ranks' scores, oldest first. Neighbouring frames are merged as the job grows older.
                items:
                  properties:
                    since:
                      description: The time of the first round of scores in the frame.
                      format: date-time
                      type: string
                    until:
                      description: The time of the last round of scores in the frame.
                      format: date-time
                      type: string
                    ranks:
                      description: The number of ranks.
                      type: integer
                    scores:
                      description: The lowest score in each band of neighbouring ranks, in percent, or -1. Of n bands, rank
                        r is in r*n//ranks.
                      items:
                        type: integer
                      type: array
                    worst:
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
                      description: The rank with the lowest score in the frame.
                  required:
                  - since
                  - until
                  - ranks
                  - scores
                  - worst
                  type: object
                type: array
              incidents:
                description: The newest incidents, oldest first. The job's status may have newer ones, or more details of
                  the last.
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
              earlierIncidents:
                description: The totals, by kind, of the incidents that no longer fit in the list.
                items:
                  properties:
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
                      description: The kind of incident.
                    count:
                      description: The number of incidents.
                      type: integer
                    downtimeSeconds:
                      description: Their total downtime.
                      type: number
                  required:
                  - kind
                  type: object
                type: array
            type: object
