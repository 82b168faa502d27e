//! Requests for virtual clusters and the consoles of their VMs.

use std::io::{self, IsTerminal, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use hansa_api::{ClusterRequest, ClusterView, Request, Response, StreamKind, UserRequest, VmState};
use hansa_model::{RequestError, ReservationNumber};

use crate::connection::send_all;
use crate::relay::{RawMode, write_and_flush};
use crate::{Client, ClientError, StreamError};

/// The byte that detaches from a console: Ctrl-], as in telnet.
const CONSOLE_ESCAPE_BYTE: u8 = 0x1d;

impl Client {
    pub fn create_cluster(&mut self, request: ClusterRequest) -> Result<ClusterView, ClientError> {
        self.send_cluster_request(UserRequest::CreateCluster(Box::new(request)))?
            .pop()
            .ok_or(ClientError::UnexpectedResponse)
    }

    pub fn list_clusters(&mut self) -> Result<Vec<ClusterView>, ClientError> {
        self.send_cluster_request(UserRequest::Clusters)
    }

    fn send_cluster_request(
        &mut self,
        request: UserRequest,
    ) -> Result<Vec<ClusterView>, ClientError> {
        match self.send_request(Request::User(request))? {
            Response::Clusters(clusters) => Ok(clusters),
            _ => Err(ClientError::UnexpectedResponse),
        }
    }

    pub fn get_cluster(&mut self, number: ReservationNumber) -> Result<ClusterView, ClientError> {
        let found =
            self.list_clusters()?.into_iter().find(|cluster| cluster.reservation.number == number);
        Ok(found.ok_or(RequestError::UnknownReservation(number))?)
    }

    /// Deletes the cluster, ending its VMs and jobs. Fails if `number` is an ordinary reservation.
    pub fn delete_cluster(&mut self, number: ReservationNumber) -> Result<(), ClientError> {
        self.get_cluster(number).and_then(|_| self.delete_reservation(number))
    }

    /// Opens a VM's serial console. The stream begins with the most recent output and ends when the
    /// client closes it.
    pub fn open_console(
        &mut self,
        cluster: ReservationNumber,
        vm_number: u32,
    ) -> Result<UnixStream, ClientError> {
        let vms = self.get_cluster(cluster)?.vms;
        let vm_count = vms.len();
        let cause = match vms.into_iter().find(|vm| vm.number == vm_number) {
            Some(vm) if matches!(vm.state, VmState::Booting | VmState::Running) => {
                return self.open_job_stream(&vm.job.into(), None, StreamKind::Console);
            }
            Some(vm) => StreamError::VmNotRunning {
                number: vm_number,
                comment: vm.comment.unwrap_or_default(),
            },
            None => StreamError::UnknownVm { cluster, vm_count },
        };
        Err(cause.into())
    }
}

/// Connects `console` to the standard streams until end of input, or until Ctrl-] is typed on a
/// terminal.
pub fn attach_console(mut console: UnixStream) -> Result<(), ClientError> {
    let (console_input, _raw_mode) = (
        console.try_clone().map_err(ClientError::with_io_context("the console"))?,
        RawMode::enable_for_stdin(),
    );
    thread::spawn(move || {
        let (mut buffer, is_terminal) = ([0; 4096], io::stdin().is_terminal());
        while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
            let escape =
                buffer[..count].iter().position(|byte| is_terminal && *byte == CONSOLE_ESCAPE_BYTE);
            if send_all(&console_input, &buffer[..escape.unwrap_or(count)]).is_err()
                || escape.is_some()
            {
                break;
            }
        }
        let _ = console_input.shutdown(Shutdown::Write);
    });
    let mut buffer = vec![0; 16 << 10];
    loop {
        match console.read(&mut buffer).map_err(ClientError::with_io_context("the console"))? {
            0 => return Ok(()),
            count => write_and_flush(&buffer[..count], io::stdout().lock())
                .map_err(ClientError::with_io_context("standard output"))?,
        }
    }
}
