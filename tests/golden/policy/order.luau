function priority(job)
    return job.builtin_priority + (if job.guest then 0 else 1)
end
