local RESERVED: { [string]: boolean } = { forbidden = true }

function verify(job)
    if RESERVED[job.name] then
        return reject(`the name {job.name} is reserved for {string.upper("operators")}`, "name")
    end
end
