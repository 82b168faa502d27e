//! The dependencies of jobs on the jobs of other sites, and their index by target.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{JobNumber, SiteName};
use hansa_protocol::RemoteDependency;

use super::{SiteState, StateError};

/// For each other site, the dependent jobs of each pending dependency on one of its jobs.
pub(super) type RemoteDependents =
    BTreeMap<SiteName, BTreeMap<RemoteDependency, BTreeSet<JobNumber>>>;

impl SiteState {
    pub(super) fn update_remote_dependencies(
        &mut self,
        number: JobNumber,
        added: &BTreeSet<RemoteDependency>,
        removed: &BTreeSet<RemoteDependency>,
    ) -> Result<(), StateError> {
        let details = self.get_job_mut(number)?.details_mut();
        for dependency in removed {
            details.remote_dependencies.remove(dependency);
            details.invalid_dependencies.remove(dependency);
        }
        details.remote_dependencies.extend(added.iter().cloned());
        self.remove_remote_dependent(number, removed);
        for dependency in added {
            let dependents = self.remote_dependents.entry(dependency.target.site.clone());
            dependents.or_default().entry(dependency.clone()).or_default().insert(number);
        }
        Ok(())
    }

    pub(super) fn invalidate_remote_dependency(
        &mut self,
        number: JobNumber,
        dependency: &RemoteDependency,
        cause: &str,
    ) -> Result<(), StateError> {
        let removed = BTreeSet::from([dependency.clone()]);
        self.update_remote_dependencies(number, &BTreeSet::new(), &removed)?;
        let details = self.get_job_mut(number)?.details_mut();
        details.invalid_dependencies.insert(dependency.clone(), cause.into());
        Ok(())
    }

    /// Removes job `number` from the index entries of `dependencies`.
    pub(super) fn remove_remote_dependent(
        &mut self,
        number: JobNumber,
        dependencies: &BTreeSet<RemoteDependency>,
    ) {
        for dependency in dependencies {
            let site = &dependency.target.site;
            let Some(dependents) = self.remote_dependents.get_mut(site) else { continue };
            let Some(numbers) = dependents.get_mut(dependency) else { continue };
            numbers.remove(&number);
            if numbers.is_empty() {
                dependents.remove(dependency);
            }
            if dependents.is_empty() {
                self.remote_dependents.remove(site);
            }
        }
    }
}
