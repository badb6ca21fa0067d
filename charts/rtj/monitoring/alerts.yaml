# A plain Prometheus rule file. A fault that rtj recovers from by itself raises no alert.
groups:
  - name: rtj
    rules:
      - alert: RTJJobFailed
        expr: max by (namespace, job_name) (rtj_job_phase{phase="Failed"}) == 1
        labels: {severity: critical}
        annotations:
          summary: A training job has failed.
          description: &see-the-job "Run: rtj status -n {{ $labels.namespace }} {{ $labels.job_name }}"

      - alert: RTJJobNotRecovering
        expr: max by (namespace, job_name) (rtj_job_phase{phase="Restarting"}) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A training job has been down for 15 minutes since a fault.
          description: *see-the-job

      - alert: RTJJobStalled
        expr: |
          max by (namespace, job_name) (changes(rtj_job_step[5m])) == 0
          and on (namespace, job_name) rtj_job_phase{phase="Running"} == 1
          unless on (namespace, job_name) rtj_job_step >= rtj_job_final_step
        for: 25m
        labels: {severity: critical}
        annotations:
          summary: A running training job has finished no step for about 30 minutes.
          description: *see-the-job

      - alert: RTJJobKeepsRestarting
        # `increase` extrapolates, so five incidents may read as a little more than five.
        expr: sum by (namespace, job_name) (increase(rtj_job_incidents_total{kind!~"Rescale|Straggler"}[1h])) > 5.5
        labels: {severity: warning}
        annotations:
          summary: A training job has had six or more faults in an hour.
          description: *see-the-job

      - alert: RTJJobCannotStart
        # A job that waits its turn needs no help.
        expr: |
          max by (namespace, job_name) (rtj_job_waiting{reason!~"ClusterBusy|NotAdmitted|SchedulingGated"}) == 1
          and on (namespace, job_name) rtj_job_phase{phase="Pending"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A training job can't start, and waiting is unlikely to change that.
          description: *see-the-job

      - alert: RTJJobSlowed
        expr: max by (namespace, job_name) (rtj_job_stragglers) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A slow node has held a training job back for 30 minutes.
          description: *see-the-job

      - alert: RTJInjectedPodsHung
        expr: max by (namespace, owner_kind, owner) (rtj_injected_hung) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Training hangs in pods that rtj watches but does not restart.
          description: "Run: kubectl describe -n {{ $labels.namespace }} {{ $labels.owner_kind }} {{ $labels.owner }}"

      - alert: RTJOperatorDown
        expr: absent(rtj_operator_links)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The rtj operator is down, or can't be scraped.
          description: Training goes on without the operator, but no job starts or recovers. Check its pod.

      - alert: RTJOperatorFailing
        expr: sum(increase(rtj_operator_pass_failures_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The rtj operator has kept failing to act on a job for 15 minutes.
          description: Look for lines with the level error in its log. They name the job and the cause.
