-- Local jobs of PRIORITY_USERS rank above all others. Within each group, builtin_priority applies.

local PRIORITY_USERS = { ceo = true }

function priority(job)
    local is_priority_user = PRIORITY_USERS[job.user] and not job.guest
    return job.builtin_priority + (if is_priority_user then 1e6 else 0)
end
