-- Written by Joulery. Charges each job the most watts that it can draw, so that Slurm holds the cap without the
-- controller. The controller lowers the charge to the job's predicted watts.

local LICENSE_NAME = "{{ license_name }}"
local NODE_WATTS = {{ node_w }}
local TOTAL_WATTS = {{ total_w }}
local NODE_COUNT = {{ node_count }}
-- How many seconds a new job waits for the controller to select its begin time. With 0, no job is deferred.
local INITIAL_HOLD_S = {{ initial_hold_s }}
-- The users who may change a job's watts and size. Add the controller's user ID, and those of administrators.
local PRIVILEGED_UIDS = { [0] = true }

local PRIORITY_BASE, MAX_PRIORITY = {{ priority_base }}, {{ max_priority }}
local NO_VAL, NO_VAL16 = 4294967294, 65534
local ESLURM_ACCESS_DENIED, ESLURM_JOB_NOT_PENDING = 2002, 2073

-- The fields that set the size of a job. Its owner cannot change them.
local SIZE_FIELDS = {
    min_nodes = NO_VAL, max_nodes = NO_VAL, num_tasks = NO_VAL, min_cpus = NO_VAL, max_cpus = NO_VAL,
    cpus_per_task = NO_VAL16, ntasks_per_node = NO_VAL16, pn_min_cpus = NO_VAL16,
}
local SIZE_STRINGS = { "req_nodes", "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }

local function get_count(value, unset_value)
    return value and value > 0 and value < unset_value and value or nil
end

local function count_hosts(hostlist)
    local total = 0
    -- Each bracket expression is replaced by its size, so that only the commas between hosts remain.
    local counted = (hostlist or ""):gsub("%[(.-)%]", function(ranges)
        local size = 0
        for first, last in ranges:gmatch("(%d+)%-?(%d*)") do
            size = size + math.abs((tonumber(last) or tonumber(first)) - tonumber(first)) + 1
        end
        return string.format("[%.0f]", size)
    end)
    for host in counted:gmatch("[^,%s]+") do
        local size = 1
        for factor in host:gmatch("%[(%d+)%]") do size = size * tonumber(factor) end
        total = total + size
    end
    return total
end

-- Slurm chooses the node count later. Each node has at least one task, or one of the devices requested for the job.
local function get_max_node_count(job)
    local count = get_count(job.max_nodes, NO_VAL)
    if not count then
        count = get_count(job.num_tasks, NO_VAL)
            or math.ceil((get_count(job.min_cpus, NO_VAL) or 1) / (get_count(job.cpus_per_task, NO_VAL16) or 1))
        for request in (job.tres_per_job or ""):gmatch("[^,]+") do
            local number, suffix = request:match("[:=](%d+)(%a?)$")
            count = math.max(count, number and suffix ~= "" and NODE_COUNT or tonumber(number or 1))
        end
    end
    return math.min(math.max(count, get_count(job.min_nodes, NO_VAL) or 1, count_hosts(job.req_nodes)), NODE_COUNT)
end

local function get_max_watts(job)
    return math.min(get_max_node_count(job) * NODE_WATTS, TOTAL_WATTS)
end

-- Returns the entries other than the watts, and the watts.
local function split_licenses(licenses)
    local others, watts = {}, 0
    for entry in (licenses or ""):gmatch("[^,;]+") do
        if entry:match("^[^:*=]*") == LICENSE_NAME then
            watts = watts + (tonumber(entry:match("%d+$") or 1))
        else
            others[#others + 1] = entry
        end
    end
    return others, watts
end

local function set_watts(job, watts)
    if (job.licenses or ""):find("|", 1, true) then
        slurm.log_user("Alternative licenses (a|b) cannot be combined with the license %s", LICENSE_NAME)
        return slurm.ERROR
    end
    local entries = split_licenses(job.licenses)
    if watts > 0 then entries[#entries + 1] = string.format("%s:%.0f", LICENSE_NAME, watts) end
    job.licenses = table.concat(entries, ",")
    return slurm.SUCCESS
end

local function changes_size(job)
    for field, unset_value in pairs(SIZE_FIELDS) do
        if job[field] and job[field] ~= unset_value then return true end
    end
    for _, field in ipairs(SIZE_STRINGS) do
        if job[field] then return true end
    end
    return false
end

-- Only a batch job that could start now, and whose owner set no time, is deferred.
local function is_deferrable(job)
    return (job.script or "") ~= "" and (job.begin_time or 0) == 0 and (job.deadline or 0) == 0 and job.priority ~= 0
        and (job.dependency or "") == "" and (job.reservation or "") == "" and (job.het_job_offset or NO_VAL) == NO_VAL
end

function slurm_job_submit(job, partitions, uid)
    if (job.admin_comment or ""):find("joulery(", 1, true) then job.admin_comment = "" end
    if INITIAL_HOLD_S > 0 and is_deferrable(job) then
        local begin_time, comment = os.time() + INITIAL_HOLD_S, job.admin_comment or ""
        job.begin_time = begin_time
        job.admin_comment = string.format("%s%sjoulery(begin=%.0f,new=1)", comment, comment == "" and "" or " ", begin_time)
    end
    return set_watts(job, get_max_watts(job))
end

function slurm_job_modify(job, record, partitions, uid)
    local is_pending = record.job_state % 256 == 0
    if PRIVILEGED_UIDS[uid] then
        -- The controller read the job as pending and not held. If that has changed, its priority would release the
        -- hold, or its licences would assume a device cap that the prolog did not apply.
        local is_from_controller = job.priority > PRIORITY_BASE and job.priority <= PRIORITY_BASE + MAX_PRIORITY
        if is_from_controller and (not is_pending or record.priority == 0) then return ESLURM_JOB_NOT_PENDING end
        return slurm.SUCCESS
    end
    local _, watts = split_licenses(record.licenses)
    local _, requested_watts = split_licenses(job.licenses)
    if (is_pending and changes_size(job)) or (requested_watts > 0 and requested_watts ~= watts) then
        return ESLURM_ACCESS_DENIED
    end
    if is_pending and (job.partition or job.features or job.min_mem_per_cpu) then
        -- The job may get other nodes, or more of them, so the controller's prediction no longer applies.
        local size = { min_nodes = record.min_nodes, max_nodes = record.max_nodes, min_cpus = record.min_cpus }
        job.licenses = job.licenses or record.licenses or ""
        return set_watts(job, math.max(watts, get_max_watts(size)))
    end
    return job.licenses and set_watts(job, watts) or slurm.SUCCESS
end
