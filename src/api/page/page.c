/* GET /: the files of this folder, which the assembler takes in as they are, joined into one page. */
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <string.h>

#include "api/routes.h"

#define INCLUDE(file) ".incbin \"src/api/page/" file "\"\n"
#define EMBED(name, includes)                                                                                \
    __asm__(".pushsection .rodata\n.globl " #name "\n" #name ":\n" includes ".byte 0\n.popsection")

#pragma GCC visibility push(hidden)
extern const char page_markup[], page_style[], page_script[];
#pragma GCC visibility pop

EMBED(page_markup, INCLUDE("page.html"));
EMBED(page_style, INCLUDE("page.css"));
EMBED(page_script, INCLUDE("common.js") INCLUDE("chat.js") INCLUDE("monitor.js"));

typedef struct Digest {
    unsigned char base64[2 * SHA256_DIGEST_LENGTH];
} Digest;

static Digest digest_of(const char *text) {
    unsigned char bytes[SHA256_DIGEST_LENGTH];
    Digest digest;
    EVP_EncodeBlock(digest.base64, SHA256((const unsigned char *)text, strlen(text), bytes), sizeof bytes);
    return digest;
}

/* The policy has the browser enforce what the scripts keep to anyway: only they run, no string becomes
 * markup, and nothing is asked of any server but this one. */
void route_page(Api *api, HttpConnection *connection) {
    (void)api;
    const Digest style = digest_of(page_style), script = digest_of(page_script);
    AUTO_FREE char *headers = string_format(
        "Content-Type: text/html; charset=utf-8\r\n"
        "Cache-Control: no-cache\r\n"
        "Content-Security-Policy: default-src 'none'; style-src 'sha256-%s'; script-src 'sha256-%s'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'\r\n",
        (const char *)style.base64, (const char *)script.base64);
    AUTO_BUFFER page = {0};
    buffer_printf(&page, "%s<style>%s</style>\n<script type=\"module\">%s</script>\n", page_markup,
                  page_style, page_script);
    http_respond(connection, 200, headers, &page);
}
