//! The dashboard's static files. They contain no site data, so they need no token.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use crate::SharedHttpBackend;

const JAVASCRIPT_CONTENT_TYPE: &str = "text/javascript; charset=utf-8";

macro_rules! embed_asset {
    ($name:literal, $kind:expr) => {
        (concat!("/assets/", $name), $kind, include_str!(concat!("../assets/", $name)))
    };
}

pub(crate) fn build_routes() -> Router<SharedHttpBackend> {
    let files = [
        ("/", "text/html; charset=utf-8", include_str!("../assets/index.html")),
        embed_asset!("icon.svg", "image/svg+xml"),
        embed_asset!("style.css", "text/css; charset=utf-8"),
        embed_asset!("app.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("api.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("dom.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("parts.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("forms.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("grid.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("site.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("timeline.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("jobs.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("job.js", JAVASCRIPT_CONTENT_TYPE),
        embed_asset!("findings.js", JAVASCRIPT_CONTENT_TYPE),
    ];
    files.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        router.route(path, get(move || async move { ([(CONTENT_TYPE, content_type)], text) }))
    })
}
