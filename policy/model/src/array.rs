//! Job array task sets. A task has a user-visible *index* and a zero-based *position*.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ValueError;
use crate::limits::MAX_ARRAY_TASKS;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArraySpec {
    pub tasks: TaskSet,
    /// Maximum number of concurrently running tasks, across all sites.
    pub limit: Option<u32>,
}

/// A range of task indices, written `first-last:step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskRange {
    pub first: u32,
    pub last: u32,
    pub step: u32,
}

impl TaskRange {
    fn count_tasks(&self) -> u32 {
        ((self.last - self.first) / self.step).saturating_add(1)
    }
}

/// A non-empty set of task indices in ascending order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<TaskRange>", into = "Vec<TaskRange>")]
pub struct TaskSet {
    /// Each range, paired with the position of its first task.
    ranges: Vec<(u32, TaskRange)>,
    count: u32,
}

impl TaskSet {
    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn get_index(&self, position: u32) -> Option<u32> {
        let range_count = self.ranges.partition_point(|(start, _)| *start <= position);
        let (start, range) = self.ranges.get(range_count.checked_sub(1)?)?;
        (position < self.count).then(|| range.first + (position - start) * range.step)
    }

    pub fn get_position(&self, index: u32) -> Option<u32> {
        let range_count = self.ranges.partition_point(|(_, range)| range.first <= index);
        let (start, range) = self.ranges.get(range_count.checked_sub(1)?)?;
        let offset = index - range.first;
        (index <= range.last && offset.is_multiple_of(range.step))
            .then(|| start + offset / range.step)
    }

    pub fn iter_indices(&self) -> impl Iterator<Item = u32> {
        self.ranges
            .iter()
            .flat_map(|(_, range)| (range.first..=range.last).step_by(range.step as usize))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TaskRangeError {
    #[error("a task range requires first <= last and step >= 1")]
    NotAscending,
    #[error("two task ranges overlap at index {index}")]
    Overlap { index: u32 },
    #[error("an array must have 1 to {MAX_ARRAY_TASKS} tasks")]
    TaskCount,
}

impl TryFrom<Vec<TaskRange>> for TaskSet {
    type Error = TaskRangeError;

    fn try_from(mut ranges: Vec<TaskRange>) -> Result<Self, Self::Error> {
        ranges.sort_unstable();
        let mut tasks = Self { ranges: Vec::with_capacity(ranges.len()), count: 0 };
        for mut range in ranges {
            if range.step == 0 || range.first > range.last {
                return Err(TaskRangeError::NotAscending);
            }
            if tasks.ranges.last().is_some_and(|(_, previous)| previous.last >= range.first) {
                return Err(TaskRangeError::Overlap { index: range.first });
            }
            range.last -= (range.last - range.first) % range.step;
            tasks.ranges.push((tasks.count, range));
            tasks.count = tasks.count.saturating_add(range.count_tasks());
        }
        match tasks.count {
            1..=MAX_ARRAY_TASKS => Ok(tasks),
            _ => Err(TaskRangeError::TaskCount),
        }
    }
}

impl From<TaskSet> for Vec<TaskRange> {
    fn from(tasks: TaskSet) -> Self {
        tasks.ranges.into_iter().map(|(_, range)| range).collect()
    }
}

/// Parses `1-9`, `1-9:2` or `1,5,20-24`, each with an optional `%limit` suffix.
impl FromStr for ArraySpec {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let build_error = |cause: &str| ValueError::new("array", text, cause);
        let parse_number = |field: &str| {
            field
                .trim()
                .parse::<u32>()
                .map_err(|_| build_error("expected a form such as 1-9, 1-9:2 or 1,5,20-24%10"))
        };
        let (list, limit) = match text.split_once('%') {
            Some((list, limit)) => (list, Some(parse_number(limit)?)),
            None => (text, None),
        };
        if limit == Some(0) {
            return Err(build_error("the concurrent task limit must be at least 1"));
        }
        let ranges = list.split(',').map(|item| {
            let (range, step) = item.split_once(':').unwrap_or((item, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Ok(TaskRange {
                first: parse_number(first)?,
                last: parse_number(last)?,
                step: parse_number(step)?,
            })
        });
        let tasks = TaskSet::try_from(ranges.collect::<Result<Vec<_>, ValueError>>()?);
        Ok(Self { tasks: tasks.map_err(|cause| build_error(&cause.to_string()))?, limit })
    }
}

impl fmt::Display for TaskSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (_, range)) in self.ranges.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, range.first)?;
            match (range.count_tasks(), range.step) {
                (1, _) => {}
                (_, 1) => write!(f, "-{}", range.last)?,
                (_, step) => write!(f, "-{}:{step}", range.last)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn task_position_and_index_conversions_are_inverse() {
        let array: ArraySpec = "20-22,3-10:3,1%4".parse().unwrap();
        let indices: Vec<u32> = array.tasks.iter_indices().collect();
        assert_eq!(
            (indices.as_slice(), array.limit),
            ([1, 3, 6, 9, 20, 21, 22].as_slice(), Some(4))
        );
        assert_eq!(array.tasks.to_string(), "1,3-9:3,20-22");
        for index in 0..30 {
            let position = indices
                .iter()
                .position(|&task_index| task_index == index)
                .map(|offset| offset as u32);
            assert_eq!(array.tasks.get_position(index), position);
            assert_eq!(array.tasks.get_index(index), indices.get(index as usize).copied());
        }
    }

    #[test]
    fn invalid_array_syntax_is_rejected() {
        for invalid in ["", "5-1", "1-9:0", "1-5,5-9", "1-9%0", "0-1000000", "0-4294967295", "a"] {
            assert!(invalid.parse::<ArraySpec>().is_err(), "{invalid}");
        }
    }
}
