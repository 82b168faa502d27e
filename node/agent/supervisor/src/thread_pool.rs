//! A pool of reusable threads, so that a short job does not pay for spawning one.

use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use hansa_agent_system::lock::LockExt;

type ThreadTask = Box<dyn FnOnce() + Send>;

/// A thread pool that grows to the peak number of concurrent jobs and never shrinks.
#[derive(Default)]
pub struct ThreadPool {
    idle_workers: Mutex<Vec<Sender<ThreadTask>>>,
}

impl ThreadPool {
    pub fn run_task(&'static self, task: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let idle = self.idle_workers.lock_ignoring_poison().pop();
        let worker = idle.map_or_else(|| self.spawn_worker_thread(), Ok)?;
        worker.send(Box::new(task)).map_err(|_| io::Error::other("the worker thread has exited"))
    }

    fn spawn_worker_thread(&'static self) -> io::Result<Sender<ThreadTask>> {
        let (worker, receiver) = mpsc::channel::<ThreadTask>();
        let sender = worker.clone();
        thread::Builder::new().spawn(move || {
            for task in receiver {
                task();
                self.idle_workers.lock_ignoring_poison().push(sender.clone());
            }
        })?;
        Ok(worker)
    }
}
