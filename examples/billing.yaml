# A small API description, for docs/how-to/call-a-published-api.md.
openapi: 3.1.0
info: {title: Billing, version: "2"}
paths:
  /invoices/{id}:
    get:
      operationId: getInvoice
      summary: Read an invoice
      parameters: [{name: id, in: path, required: true, schema: {type: string}}]
      responses: {"200": {description: The invoice}}
  /invoices/{id}/refunds:
    post:
      operationId: createRefund
      summary: Pay back all or part of an invoice
      parameters: [{name: id, in: path, required: true, schema: {type: string}}]
      requestBody:
        required: true
        content:
          application/x-www-form-urlencoded:
            schema:
              type: object
              required: [amount]
              properties:
                amount: {type: number, exclusiveMinimum: 0}
                reason: {type: string}
      responses: {"201": {description: The refund}}
