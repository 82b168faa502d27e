-- Jobs are ordered by APPLICATION_RANKS, highest first; other applications have rank 0.
-- A job names its application with `-l software=NAME`.

local APPLICATION_RANKS = { forecast = 2, reservoir = 1 }

function priority(job)
    local rank = APPLICATION_RANKS[job.resources.software] or 0
    return job.builtin_priority + rank * 1e6
end
