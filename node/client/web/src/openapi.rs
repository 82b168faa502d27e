//! Completes the OpenAPI document generated from the routes with the parts common to all of them.

use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, OpenApi, Ref, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};

use crate::error::ApiError;

pub(crate) fn complete_document(mut document: OpenApi) -> OpenApi {
    document.info = Info::new("Hansa", env!("CARGO_PKG_VERSION"));
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let components = document.components.get_or_insert_default();
    components
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.schemas.insert(ApiError::name().into(), ApiError::schema());

    let content = Content::new(Some(Ref::from_schema_name(ApiError::name())));
    let error_response = ResponseBuilder::new()
        .description("Error response")
        .content("application/json", content)
        .build();
    for path in document.paths.paths.values_mut() {
        let methods =
            [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete];
        for operation in methods.into_iter().flatten() {
            operation.responses.responses.insert("default".into(), error_response.clone().into());
        }
    }
    document
}
