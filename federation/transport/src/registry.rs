//! Registry of the open connection to each agent, peer or replica.

use std::hash::Hash;

use dashmap::DashMap;
use serde::Serialize;

use crate::Connection;

pub struct ConnectionRegistry<Key, Out>(DashMap<Key, Connection<Out>>);

impl<Key: Eq + Hash, Out> Default for ConnectionRegistry<Key, Out> {
    fn default() -> Self {
        Self(DashMap::new())
    }
}

impl<Key: Eq + Hash + Clone, Out: Serialize> ConnectionRegistry<Key, Out> {
    pub fn get(&self, key: &Key) -> Option<Connection<Out>> {
        self.0.get(key).map(|connection| connection.clone())
    }

    pub fn list_connections(&self) -> Vec<(Key, Connection<Out>)> {
        self.0.iter().map(|entry| (entry.key().clone(), entry.value().clone())).collect()
    }

    /// Drops `message` if `key` has no connection.
    pub fn send(&self, key: &Key, message: &Out) {
        if let Some(connection) = self.0.get(key) {
            connection.send(message);
        }
    }

    /// Registers `connection` and closes the previous connection for `key`.
    pub fn insert(&self, key: Key, connection: Connection<Out>) {
        if let Some(previous_connection) = self.0.insert(key, connection) {
            previous_connection.close("replaced by a newer connection");
        }
    }

    /// Closes the connection for `key` and returns whether there was one.
    pub fn close(&self, key: &Key, reason: &str) -> bool {
        self.0.remove(key).inspect(|(_, connection)| connection.close(reason)).is_some()
    }

    /// Removes `connection` unless another connection has replaced it.
    pub fn remove(&self, key: &Key, connection: &Connection<Out>) {
        self.0.remove_if(key, |_, current| current == connection);
    }

    pub fn close_all(&self, reason: &str) {
        self.0.retain(|_, connection| {
            connection.close(reason);
            false
        });
    }
}
