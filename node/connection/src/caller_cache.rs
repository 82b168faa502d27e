//! Resolves a uid to a `Caller`. Results are cached because a lookup may query a directory server.

use std::ffi::CString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use hansa_model::{Caller, RequestError};
use nix::unistd::{Group, Uid, User, getgrouplist};

/// Maximum time for which a change of group membership is not detected.
const CACHE_TTL: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct CallerCache(Arc<DashMap<CacheKey, (Instant, Caller)>>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum CacheKey {
    Uid(u32),
    Name(String),
}

impl CallerCache {
    pub async fn get_by_uid(&self, uid: u32) -> Result<Caller, RequestError> {
        let find_user = move || User::from_uid(Uid::from_raw(uid));
        self.get_or_look_up(CacheKey::Uid(uid), look_up_caller(format!("uid {uid}"), find_user))
            .await
    }

    /// Looks up the caller with account `name`, bypassing the cache.
    pub async fn look_up_by_name(name: String) -> Result<Caller, RequestError> {
        look_up_caller(name.clone(), move || User::from_name(&name)).await
    }

    /// Returns `caller` with the current groups of its account.
    pub async fn refresh_groups(&self, caller: Caller) -> Result<Caller, RequestError> {
        let name = caller.name.to_string();
        let account =
            self.get_or_look_up(CacheKey::Name(name.clone()), Self::look_up_by_name(name)).await?;
        Ok(Caller { groups: account.groups, ..caller })
    }

    async fn get_or_look_up(
        &self,
        key: CacheKey,
        lookup: impl Future<Output = Result<Caller, RequestError>>,
    ) -> Result<Caller, RequestError> {
        if let Some(cached) = self.0.get(&key).filter(|cached| cached.0.elapsed() < CACHE_TTL) {
            return Ok(cached.1.clone());
        }
        let caller = lookup.await?;
        self.0.insert(key, (Instant::now(), caller.clone()));
        Ok(caller)
    }
}

async fn look_up_caller(
    account_label: String,
    find_user: impl FnOnce() -> nix::Result<Option<User>> + Send + 'static,
) -> Result<Caller, RequestError> {
    let result =
        tokio::task::spawn_blocking(|| build_caller(&find_user()?.ok_or("no such account")?)).await;
    result.unwrap_or_else(|panic| Err(panic.into())).map_err(|cause| {
        RequestError::Unauthorized(format!("cannot look up {account_label}: {cause}"))
    })
}

fn build_caller(user: &User) -> Result<Caller, Box<dyn std::error::Error + Send + Sync>> {
    let mut gids = getgrouplist(&CString::new(user.name.as_str())?, user.gid)?;
    gids.sort_by_key(|gid| *gid != user.gid);
    let mut groups = Vec::new();
    for gid in gids {
        // A group without a name, or whose name is invalid in a policy file, matches no rule and is
        // omitted. The primary group is the group of the user's jobs and must stay first, so it
        // falls back to its gid.
        let name = Group::from_gid(gid)?.and_then(|group| group.name.parse().ok());
        groups.extend(name.or_else(|| gid.to_string().parse().ok().filter(|_| gid == user.gid)));
    }
    Ok(Caller::new(user.name.parse()?, groups))
}
