-- The user with the lowest usage_hours ranks first, and each user's jobs are in FIFO order.

function priority(job)
    -- Under a thousandth of a CPU-hour, so wait time only breaks ties.
    local age_factor = 1e-3 * job.waited / (job.waited + 3600)
    return age_factor - job.usage_hours
end
