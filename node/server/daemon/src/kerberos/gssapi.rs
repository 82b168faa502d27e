//! Bindings to the subset of the system's GSSAPI (RFC 2744) that Hansa uses. The library is loaded
//! at first use, so neither the build nor a site without Kerberos depends on it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;

const LIBRARY_NAME: &str = "libgssapi_krb5.so.2";
const SERVICE_NAME: &str = "hansa";

/// OID 1.2.840.113554.1.2.2, specified so that no other mechanism is negotiated.
const KERBEROS_MECHANISM_OID: &[u8] = b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02";
/// 1.2.840.113554.1.2.1.4: names of the form `service@host`.
const HOST_BASED_SERVICE_OID: &[u8] = b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x01\x04";
const GSS_S_COMPLETE: u32 = 0;
const GSS_S_CONTINUE_NEEDED: u32 = 1;
const GSS_C_MUTUAL_FLAG: u32 = 2;
const GSS_C_ACCEPT: c_int = 2;
const GSS_C_GSS_CODE: c_int = 1;
const GSS_C_MECH_CODE: c_int = 2;

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum GssError {
    #[error("Kerberos is not installed: cannot load {LIBRARY_NAME}: {0}")]
    LibraryMissing(String),
    #[error("Kerberos cannot {operation}: {cause}")]
    Failed { operation: &'static str, cause: String },
}

type GssHandle = *mut c_void;
type MinorStatusPointer = *mut u32;

#[repr(C)]
struct GssBuffer(usize, *const u8);

#[repr(C)]
struct Oid(u32, *const u8);

#[repr(C)]
struct OidSet(usize, *const Oid);

/// The initiator and acceptor addresses, both unused, and the application data.
#[repr(C)]
struct ChannelBindings(u32, GssBuffer, u32, GssBuffer, GssBuffer);

#[repr(C)]
struct CredentialStoreEntry(*const c_char, *const c_char);

#[repr(C)]
struct CredentialStore(u32, *const CredentialStoreEntry);

impl GssBuffer {
    const EMPTY: Self = Self(0, null());

    fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.len(), bytes.as_ptr())
    }
}

fn to_oid(bytes: &'static [u8]) -> Oid {
    Oid(bytes.len() as u32, bytes.as_ptr())
}

fn build_channel_bindings(channel_binding: &[u8]) -> ChannelBindings {
    ChannelBindings(
        0,
        GssBuffer::EMPTY,
        0,
        GssBuffer::EMPTY,
        GssBuffer::from_bytes(channel_binding),
    )
}

macro_rules! declare_gss_functions {
    ($($name:ident($($argument:ty),*);)*) => {
        struct Gss {
            $($name: unsafe extern "C" fn(MinorStatusPointer, $($argument),*) -> u32,)*
            _library: Library,
        }

        fn load_gss_functions() -> Result<Gss, libloading::Error> {
            // SAFETY: the library's initialisers are harmless, the signatures are those of
            // <gssapi/gssapi_ext.h>, and the pointers live no longer than `_library`.
            unsafe {
                let library = Library::new(LIBRARY_NAME)?;
                Ok(Gss { $($name: *library.get(stringify!($name))?,)* _library: library })
            }
        }
    };
}

declare_gss_functions! {
    gss_import_name(&GssBuffer, &Oid, &mut GssHandle);
    gss_display_name(GssHandle, &mut GssBuffer, *mut *const Oid);
    gss_display_status(u32, c_int, *const Oid, &mut u32, &mut GssBuffer);
    gss_acquire_cred_from(
        GssHandle, u32, &OidSet, c_int, &CredentialStore, &mut GssHandle, *mut c_void, *mut u32
    );
    gss_init_sec_context(
        GssHandle, &mut GssHandle, GssHandle, &Oid, u32, u32, &ChannelBindings, &GssBuffer, *mut c_void, &mut GssBuffer,
        &mut u32, *mut u32
    );
    gss_accept_sec_context(
        &mut GssHandle, GssHandle, &GssBuffer, &ChannelBindings, &mut GssHandle, *mut c_void, &mut GssBuffer, *mut u32,
        *mut u32, *mut GssHandle
    );
    gss_release_buffer(&mut GssBuffer);
    gss_release_name(&mut GssHandle);
    gss_release_cred(&mut GssHandle);
    gss_delete_sec_context(&mut GssHandle, *mut GssBuffer);
}

fn get_gss_library() -> Result<&'static Gss, GssError> {
    static GSS: LazyLock<Result<Gss, GssError>> = LazyLock::new(|| {
        load_gss_functions().map_err(|cause| GssError::LibraryMissing(cause.to_string()))
    });
    GSS.as_ref().map_err(GssError::clone)
}

impl Gss {
    /// Runs `call` and returns a formatted error for `operation` unless its major status is
    /// `expected`.
    fn call_checked(
        &self,
        operation: &'static str,
        expected: u32,
        call: impl FnOnce(MinorStatusPointer) -> u32,
    ) -> Result<(), GssError> {
        let mut minor = 0;
        let major = call(&raw mut minor);
        if major == expected {
            return Ok(());
        }
        let cause = [(minor, GSS_C_MECH_CODE), (major, GSS_C_GSS_CODE)]
            .into_iter()
            .filter(|(code, _)| *code != 0)
            .map(|(code, kind)| self.format_status(code, kind))
            .find(|text| !text.is_empty() && text != "Success");
        Err(GssError::Failed {
            operation,
            cause: cause.unwrap_or_else(|| "the context exchange ended early".into()),
        })
    }

    fn format_status(&self, code: u32, kind: c_int) -> String {
        let mut text = GssBuffer::EMPTY;
        // SAFETY: every pointer is to a live local, or is an optional null.
        unsafe { (self.gss_display_status)(&mut 0, code, kind, null(), &mut 0, &mut text) };
        String::from_utf8_lossy(&self.take_buffer(text)).into()
    }

    /// Copies and frees a buffer that the library has filled, or left empty.
    fn take_buffer(&self, mut buffer: GssBuffer) -> Vec<u8> {
        if buffer.1.is_null() {
            return Vec::new();
        }
        // SAFETY: the library allocated `buffer.0` bytes at `buffer.1`, and they are freed once.
        unsafe {
            let bytes = std::slice::from_raw_parts(buffer.1, buffer.0).to_vec();
            (self.gss_release_buffer)(&mut 0, &mut buffer);
            bytes
        }
    }
}

/// The GSSAPI handles of one context establishment. Each is null until a call sets it.
struct SecurityContext {
    gss: &'static Gss,
    service: GssHandle,
    client: GssHandle,
    credentials: GssHandle,
    context: GssHandle,
}

// SAFETY: GSSAPI handles have no thread affinity, and the handles of a `SecurityContext` are used
// by one thread at a time.
unsafe impl Send for SecurityContext {}

impl SecurityContext {
    fn new(service: &str) -> Result<Self, GssError> {
        let (gss, null_handle) = (get_gss_library()?, null_mut());
        let mut security_context = Self {
            gss,
            service: null_handle,
            client: null_handle,
            credentials: null_handle,
            context: null_handle,
        };
        let (name, kind) =
            (GssBuffer::from_bytes(service.as_bytes()), to_oid(HOST_BASED_SERVICE_OID));
        // SAFETY: the buffers outlive the call, which copies the data that it retains.
        gss.call_checked("import the service name", GSS_S_COMPLETE, |minor| unsafe {
            (gss.gss_import_name)(minor, &name, &kind, &mut security_context.service)
        })?;
        Ok(security_context)
    }
}

impl Drop for SecurityContext {
    fn drop(&mut self) {
        // SAFETY: each handle was allocated by the library or is null, which these calls accept.
        unsafe {
            (self.gss.gss_delete_sec_context)(&mut 0, &mut self.context, null_mut());
            (self.gss.gss_release_cred)(&mut 0, &mut self.credentials);
            (self.gss.gss_release_name)(&mut 0, &mut self.client);
            (self.gss.gss_release_name)(&mut 0, &mut self.service);
        }
    }
}

/// The client side of a context establishment.
pub(super) struct Initiator {
    security_context: SecurityContext,
    channel_binding: [u8; 32],
}

impl Initiator {
    /// Starts the exchange and returns the token for the server on `host`.
    pub fn start_exchange(
        host: &str,
        channel_binding: [u8; 32],
    ) -> Result<(Self, Vec<u8>), GssError> {
        let mut initiator = Self {
            security_context: SecurityContext::new(&format!("{SERVICE_NAME}@{host}"))?,
            channel_binding,
        };
        let token =
            initiator.init_context("get a ticket for the server", GSS_S_CONTINUE_NEEDED, &[])?;
        Ok((initiator, token))
    }

    /// Succeeds only if the server holds the service key and has the same channel binding.
    pub fn verify_server(mut self, server_token: &[u8]) -> Result<(), GssError> {
        self.init_context("verify the server", GSS_S_COMPLETE, server_token).map(drop)
    }

    fn init_context(
        &mut self,
        operation: &'static str,
        expected: u32,
        input: &[u8],
    ) -> Result<Vec<u8>, GssError> {
        let SecurityContext { gss, service, ref mut context, .. } = self.security_context;
        let mut output = GssBuffer::EMPTY;
        // SAFETY: the handles belong to `self.security_context`, and the buffers outlive the call.
        let result = gss.call_checked(operation, expected, |minor| unsafe {
            (gss.gss_init_sec_context)(
                minor,
                null_mut(),
                context,
                service,
                &to_oid(KERBEROS_MECHANISM_OID),
                GSS_C_MUTUAL_FLAG,
                0,
                &build_channel_bindings(&self.channel_binding),
                &GssBuffer::from_bytes(input),
                null_mut(),
                &mut output,
                &mut 0,
                null_mut(),
            )
        });
        let output = gss.take_buffer(output);
        result.map(|()| output)
    }
}

/// Verifies `token` against any `hansa/HOST` key in the keytab. Returns the client principal and
/// the server's mutual authentication token.
pub(super) fn accept_context(
    keytab: Option<&Path>,
    token: &[u8],
    channel_binding: &[u8],
) -> Result<(String, Vec<u8>), GssError> {
    let mut security_context = SecurityContext::new(SERVICE_NAME)?;
    security_context.read_keytab(keytab)?;
    let (gss, mut server_token, mut principal) =
        (security_context.gss, GssBuffer::EMPTY, GssBuffer::EMPTY);
    // SAFETY: the handles belong to `security_context`, and the buffers outlive the call.
    let accepted = gss.call_checked("accept the ticket", GSS_S_COMPLETE, |minor| unsafe {
        (gss.gss_accept_sec_context)(
            minor,
            &mut security_context.context,
            security_context.credentials,
            &GssBuffer::from_bytes(token),
            &build_channel_bindings(channel_binding),
            &mut security_context.client,
            null_mut(),
            &mut server_token,
            null_mut(),
            null_mut(),
            null_mut(),
        )
    });
    let server_token = gss.take_buffer(server_token);
    accepted?;
    // SAFETY: a complete context has set the client's name.
    gss.call_checked("format the client principal name", GSS_S_COMPLETE, |minor| unsafe {
        (gss.gss_display_name)(minor, security_context.client, &mut principal, null_mut())
    })?;
    Ok((String::from_utf8_lossy(&gss.take_buffer(principal)).into(), server_token))
}

impl SecurityContext {
    fn read_keytab(&mut self, keytab: Option<&Path>) -> Result<(), GssError> {
        let operation = "read the server's keytab";
        let keytab = keytab.map(|path| CString::new(path.as_os_str().as_bytes())).transpose();
        let keytab =
            keytab.map_err(|cause| GssError::Failed { operation, cause: cause.to_string() })?;
        let entry =
            keytab.as_ref().map(|path| CredentialStoreEntry(c"keytab".as_ptr(), path.as_ptr()));
        let store = CredentialStore(entry.is_some().into(), entry.as_slice().as_ptr());
        let (gss, mechanism) = (self.gss, to_oid(KERBEROS_MECHANISM_OID));
        // SAFETY: the store, its strings and the mechanism outlive the call.
        gss.call_checked(operation, GSS_S_COMPLETE, |minor| unsafe {
            (gss.gss_acquire_cred_from)(
                minor,
                self.service,
                0,
                &OidSet(1, &raw const mechanism),
                GSS_C_ACCEPT,
                &store,
                &mut self.credentials,
                null_mut(),
                null_mut(),
            )
        })
    }
}
