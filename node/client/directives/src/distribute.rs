//! Distributes a job-wide total across the job's chunks.

use hansa_model::{ByteSize, Chunk, ResourceRequest};

/// Assigns each chunk instance an equal share of `total`. The first instances each get one extra
/// unit of the remainder.
pub(crate) fn distribute_total(
    request: &mut ResourceRequest,
    total: u64,
    set_share: impl Fn(&mut Chunk, u64),
) {
    let instance_count = request.count_chunks().max(1);
    let (share, mut remainder) = (total / instance_count, total % instance_count);
    for chunk in std::mem::take(&mut request.chunks) {
        let larger_count = chunk.count.min(remainder.try_into().unwrap_or(u32::MAX));
        remainder -= u64::from(larger_count);
        for (count, amount) in
            [(larger_count, share.saturating_add(1)), (chunk.count - larger_count, share)]
        {
            let mut part = Chunk { count, ..chunk.clone() };
            set_share(&mut part, amount);
            request.chunks.extend((count > 0).then_some(part));
        }
    }
}

pub(crate) fn distribute_count(
    request: &mut ResourceRequest,
    total: u32,
    set_share: impl Fn(&mut Chunk, u32),
) {
    distribute_total(request, total.into(), |chunk, share| set_share(chunk, share as u32));
}

/// Distributes `total` in MiB, KiB or bytes, using the largest unit that keeps the total exact and
/// gives each chunk at least one unit.
pub(crate) fn distribute_memory(request: &mut ResourceRequest, total: ByteSize) {
    let is_usable_unit =
        |unit: &u64| total.0.is_multiple_of(*unit) && total.0 / unit >= request.count_chunks();
    let unit = [1 << 20, 1 << 10].into_iter().find(is_usable_unit).unwrap_or(1);
    distribute_total(request, total.0 / unit, |chunk, share| {
        chunk.mem = ByteSize(share).saturating_mul(unit)
    });
}
