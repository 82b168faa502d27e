-- Checks that policy rules cannot express: routes GPU jobs to `gpu`, and limits interactive walltime.

local SECONDS_PER_HOUR = 3600

function verify(job)
    if job.interactive and job.walltime > 8 * SECONDS_PER_HOUR then
        return reject("an interactive job lasts 8 hours at most; add -l walltime=8:00:00", "long-session")
    end
    if job.ngpus > 0 and job.queue ~= "gpu" and not job.guest then
        job.queue = "gpu"
    end
    if job.ngpus > 0 and job.ncpus > 16 * job.ngpus then
        note("more than 16 CPUs for each GPU may mean a long wait")
    end
end
