# Deployments for a Prefect work pool whose workers have Joulery installed. See docs/operations.md.
# JOULERY_SITE and JOULERY_OUT are absolute paths on the workers, and are read when you run `prefect deploy --all`.
name: joulery

# There is no code to fetch. Runs with no `out` write to runs/ in this directory.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  work_pool: &work_pool
    name: joulery

deployments:
  - name: scheduled
    entrypoint: flows.replan_site
    parameters:
      site: "{{ $JOULERY_SITE }}"
      out: "{{ $JOULERY_OUT }}"
    schedules:
      - cron: "*/15 * * * *"
        timezone: UTC
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool: *work_pool

  - name: on-demand
    entrypoint: flows.plan_site
    parameters:
      site: "{{ $JOULERY_SITE }}"
    work_pool: *work_pool
