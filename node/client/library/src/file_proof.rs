//! Proves to a job's origin that the job's site shares the files of its owner.

use std::{env, fs};

use hansa_api::{Request, Response, ServerRequest};
use hansa_model::RequestError;

use crate::{Client, ClientError};

impl Client {
    /// Sends `request`. If the calling job's origin requires a proof first, gives it and sends
    /// `request` again.
    pub fn send_request(&mut self, request: Request) -> Result<Response, ClientError> {
        let path = match self.send_with_retries(&request) {
            Err(ClientError::Rejected(RequestError::FileProofRequired(path)))
                if env::var_os("PBS_JOBID").is_some() =>
            {
                path
            }
            result => return result,
        };
        let proof_result = self.prove_file_access(&path);
        // Another command of the job may have given the proof meanwhile.
        match self.send_with_retries(&request) {
            Err(ClientError::Rejected(RequestError::FileProofRequired(_)))
                if let Err(cause) = proof_result =>
            {
                Err(ClientError::FilesNotShared(Box::new(cause)))
            }
            result => result,
        }
    }

    fn prove_file_access(&mut self, path: &str) -> Result<(), ClientError> {
        let file = fs::OpenOptions::new().append(true).create(true).open(path);
        file.map_err(ClientError::with_io_context(format!("cannot create {path}")))?;
        let result = self.send_with_retries(&Request::Server(ServerRequest::ProveFileAccess(())));
        let removal = fs::remove_file(path);
        result?;
        removal.map_err(ClientError::with_io_context(format!("cannot remove {path}")))
    }
}
